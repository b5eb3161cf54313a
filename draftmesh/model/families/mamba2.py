"""The Mamba-2 layer of Nemotron-H and Granite 4."""

from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import LinearSpec, MambaSpec, NormSpec, StateSpec

_UNLIMITED = 1e30


def mixer(
    fields: Fields, name: str, state: StateSpec, eps: float, bias: bool, convolution_bias: bool
) -> MambaSpec:
    if state.value_heads % state.key_heads:
        raise fields.invalid(f"{state.value_heads} heads cannot share {state.key_heads} groups")
    match limit := fields.get("time_step_limit", list, [0, _UNLIMITED]):
        case [0, {"__float__": "Infinity"}]:  # as transformers 5 writes it
            pass
        case [0, int(most) | float(most)] if most >= _UNLIMITED:
            pass
        case _:
            raise fields.unsupported("time_step_limit", limit)
    hidden, heads = fields.size("hidden_size"), state.value_heads
    keys, values = state.key_heads * state.key_dim, heads * state.value_dim
    sizes = (values, values, keys, keys, heads)
    inputs = LinearSpec(f"{name}.in_proj", sum(sizes), hidden, bias)
    gate, value, key, query, step = inputs.split(*sizes)
    return MambaSpec(
        state,
        *(query, key, value, gate, step),
        output=LinearSpec(f"{name}.out_proj", hidden, values, bias),
        norm=NormSpec(f"{name}.norm", values, eps),
        convolution=f"{name}.conv1d.weight",
        log_rates=f"{name}.A_log",
        step_bias=f"{name}.dt_bias",
        convolution_bias=f"{name}.conv1d.bias" if convolution_bias else None,
        skip=f"{name}.D",
    )
