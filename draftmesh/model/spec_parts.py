"""Lists the tensors that a spec names, whatever kinds of layers it has."""

from collections.abc import Iterator
from dataclasses import is_dataclass

from draftmesh.model.spec import ExpertsSpec, LayerNormSpec, LinearSpec, NormSpec

EMBEDDINGS, OUTPUT = "model.embed_tokens", "lm_head"  # the modules at a decoder's two ends

Part = str | LinearSpec | NormSpec | LayerNormSpec


def parts(spec: object, copies: int = 1) -> Iterator[tuple[Part, int]]:
    """Each with its number of copies: an expert's matrix stands for every expert's."""
    match spec:
        case str() | LinearSpec() | NormSpec() | LayerNormSpec():
            yield spec, copies
        case tuple():
            yield from (part for each in spec for part in parts(each, copies))
        case ExpertsSpec():
            for each in vars(spec).values():
                yield from parts(each, spec.count if each is spec.expert else copies)
        case _ if is_dataclass(spec):
            yield from parts(tuple(vars(spec).values()), copies)


def tensor_names(spec: object) -> Iterator[str]:
    for part, copies in parts(spec):
        names = [part if isinstance(part, str) else f"{part.name}.weight"]
        if isinstance(part, LayerNormSpec) or (isinstance(part, LinearSpec) and part.bias):
            names.append(f"{part.name}.bias")
        yield from (name.format(number) for name in names for number in range(copies))
