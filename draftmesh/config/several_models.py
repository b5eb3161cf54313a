"""Which flags go where, when `serve` or a gateway has several models."""

from collections.abc import Iterable, Sequence

from draftmesh.config.flags import dashed, flags_of
from draftmesh.config.front import FrontFlags
from draftmesh.config.options import GatewayOptions, ServedFlags, ServiceOptions
from draftmesh.errors import DraftmeshError

_OF_THE_MESH = {*flags_of(FrontFlags), *flags_of(ServiceOptions), "shm_dir"}
_OF_ONE_MODEL = (
    *("revision", "served_model_name", "served_model_alias", "lora_modules", "chat_template"),
    *("convert", "hf_overrides", "mmproj"),
    *("verifier_address", "prefill_address", "drafter_address"),
)


def require_shareable(names: Iterable[str]) -> None:
    """Of the flags that are given for all of several models."""
    for name in names:
        if name in _OF_ONE_MODEL:
            raise DraftmeshError(
                f"{dashed(name)} is for one model, and there are several; "
                "give it in that model's entry under `models:` in --config"
            )


def require_own(names: Iterable[str]) -> None:
    """Of the flags in a model's entry."""
    for name in names:
        if name in _OF_THE_MESH:
            raise DraftmeshError(
                f"{dashed(name)} is for all models together; give it outside `models:`"
            )


def require_distinct(models: Sequence[ServedFlags]) -> None:
    names = [name for each in models for name in dict.fromkeys(each.served_names)]
    if twice := _repeated(names):
        raise DraftmeshError(
            f"two models are named {twice}; give each its own `served-model-name` in --config"
        )
    gateways = (each for each in models if isinstance(each, GatewayOptions))
    if twice := _repeated([at for each in gateways for at in set(each.verifier_address)]):
        raise DraftmeshError(
            f"two models have the verifier at {twice}; give each its own `verifier-address`"
        )


def _repeated(items: list[str]) -> str | None:
    return next((item for item in items if items.count(item) > 1), None)
