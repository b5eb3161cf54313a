"""What `--drafter auto` takes with no second model, and whether there is room for one."""

from draftmesh.config.drafters import LOOKUPS
from draftmesh.config.options import ServeOptions, VerifierOptions
from draftmesh.model.spec import ModelConfig
from draftmesh.runtime.devices import gpus

_LEAST_WEIGHTS = 10**9  # in a smaller model's pass, reading the weights is too small a part
_SPARE_SHARE = 0.25  # of the memory that the weights leave


def default_drafters(
    options: ServeOptions | VerifierOptions, config: ModelConfig, has_mtp: bool, free_memory: int
) -> tuple[str, ...]:
    ngram = ("ngram",) if isinstance(options, ServeOptions) and options.tunes_ngram else ()
    if has_mtp:
        return (*LOOKUPS, *ngram, "mtp")
    return (*LOOKUPS, *ngram, *(["self"] if _copy_wins(options, config, free_memory) else []))


def _copy_wins(
    options: ServeOptions | VerifierOptions, config: ModelConfig, free_memory: int
) -> bool:
    """For a large dense model in floats on a CPU, whose passes a 4-bit copy makes far cheaper."""
    copy_bytes = config.weight_bytes(options.dtype, "int4")
    return (
        config.bytes_per_weight(options.dtype, options.quantization) >= 2
        and _LEAST_WEIGHTS <= config.weights_read(1) == config.weights_read(2)
        and can_add_model(options, config, copy_bytes, free_memory)
    )


def can_add_model(
    options: ServeOptions | VerifierOptions,
    config: ModelConfig,
    size_bytes: int = 0,
    free_memory: int = 0,
) -> bool:
    """Whether each decoding verifier can use and hold a drafting model; by default, of any size."""
    decoders, prefills = 1, 0
    if isinstance(options, ServeOptions):
        decoders, prefills = options.verifiers, options.prefill
    weights = (decoders + prefills) * config.weight_bytes(options.dtype, options.quantization)
    return (
        options.draft_tokens != 0
        and options.tensor_parallel_size == 1
        and not gpus(options.device)
        and decoders * size_bytes <= _SPARE_SHARE * max(0, free_memory - weights)
    )
