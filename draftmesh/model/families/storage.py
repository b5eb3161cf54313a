"""Reads `quantization_config`, and refuses what the weights' readers would misread."""

from draftmesh.errors import DraftmeshError
from draftmesh.model.families import modelopt
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import LayerSpec, Storage

_SCALE_BITS = 0.5  # a float16 scale and a float32 offset for a group of about 128
_PLAIN_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# compressed-tensors' formats, by the weights' type.
_COMPRESSED_FORMATS = {
    **dict.fromkeys(("int4", "int8", "float8"), _PLAIN_FORMATS),
    "float4": ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


def read_storage(config: Fields, layers: tuple[LayerSpec, ...]) -> Storage | None:
    if not (given := config.get("quantization_config", dict)):
        return None
    fields = Fields(given, config.model)
    method = str(given.get("quant_method", "quantized")).lower()
    if method == "gguf":  # as GgufFiles writes it
        return Storage(method, fields.number("bits"))
    if modelopt.is_modelopt(fields):
        if others := modelopt.algorithms(fields) - modelopt.BITS.keys():
            raise _unsupported(fields, f"ModelOpt weights of type {min(others)}")
        return Storage("modelopt", modelopt.mean_bits(fields, layers))
    if method == "mxfp4":
        return Storage(method, 4 + _SCALE_BITS)
    if method == "compressed-tensors":
        return _compressed_tensors(fields)
    if method in ("awq", "gptq"):
        layout = given.get("version") if method == "awq" else given.get("checkpoint_format")
        layout = str(layout or given.get("format") or method).lower()
        bits = fields.count("bits") or fields.count("w_bit", 4 if method == "awq" else 0)
        if layout not in (method, "gemm", "gptq_v2"):
            raise _unsupported(fields, f"{method.upper()} weights in the layout {layout}")
        if bits not in ((4,) if method == "awq" else (4, 8)):
            raise _unsupported(fields, f"{method.upper()} weights of {bits or 'unknown'} bits")
        group = max(0, fields.get("group_size", int, 0))
        return Storage(layout if layout == "gptq_v2" else method, bits + _SCALE_BITS, group)
    block = fields.integers("weight_block_size")
    if method == "fp8" and not block:  # a scale for each matrix, or for each output
        return Storage(method, 8)
    if method != "fp8" or len(block) != 2 or min(block) < 1:
        raise _unsupported(fields, f"{method.upper()} weights")
    return Storage(method, 8 + 32 / block[1], fp8_block=block)


def _compressed_tensors(fields: Fields) -> Storage:
    sparsity = fields.get("sparsity_config", dict, {}).get("format", "dense")
    if fields.values.get("transform_config") or sparsity != "dense":
        raise _unsupported(fields, "compressed-tensors weights with transforms or sparse storage")
    most = 0
    block: tuple[int, ...] = ()
    groups = fields.within("config_groups")
    for name in groups.values:
        group = groups.within(name)
        layout = group.get("format", str) or fields.get("format", str)
        weights = group.within("weights")
        bits, kind = weights.size("num_bits", 8), weights.get("type", str, "int")
        if layout not in _COMPRESSED_FORMATS.get(f"{kind}{bits}", ()):
            raise _unsupported(fields, f"compressed-tensors weights of type {kind}{bits}, {layout}")
        most, block = max(most, bits), weights.integers("block_structure") or block
    return Storage("compressed-tensors", most + _SCALE_BITS if most else 16, fp8_block=block)


def _unsupported(fields: Fields, what: str) -> DraftmeshError:
    return DraftmeshError(
        f"{fields.model} holds {what}, which are not supported; use the unquantized checkpoint, "
        "a GGUF file, 4-bit AWQ, 4-bit or 8-bit GPTQ or compressed-tensors, "
        "NVFP4, or plain or block-scaled FP8"
    )
