"""Rewrites a checkpoint as AWQ, GPTQ, compressed-tensors or ModelOpt stores it."""

import re

import numpy as np
import torch

from support.checkpoints import edit_json, edit_weights


def _words(codes, bits):
    """Packs the last dimension into int32, from the low bits up."""
    codes = np.pad(codes.numpy(), ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    each = codes.astype(np.uint32).reshape(len(codes), -1, 32 // bits)
    words = (each << np.arange(0, 32, bits, dtype=np.uint32)).sum(2, dtype=np.uint32)
    return torch.from_numpy(words.view(np.int32))


def _awq(codes, zeros, scales, group_of, bits):
    def interleaved(each):
        return _words(each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}


def _gptq(codes, zeros, scales, group_of, bits, less=1):
    stored = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - less, bits)}
    return stored | {"scales": scales.T, "g_idx": group_of.int()}


def _packed(codes, zeros, scales, group_of, bits):
    stored = {"weight_packed": _words(codes, bits), "weight_scale": scales}
    if (group_of.diff() < 0).any():
        stored["weight_g_idx"] = group_of.int()
    if (zeros != 1 << bits - 1).any():
        stored["weight_zero_point"] = _words(zeros.T, bits).T
    return stored | {"weight_shape": torch.tensor(codes.shape)}


def _int8(codes, zeros, scales, group_of, bits):
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}


def compressed(layout, bits, kind="int"):
    groups = {"group_0": {"weights": {"num_bits": bits, "type": kind}, "targets": ["Linear"]}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
# Each has a writer, a quantization_config, and how it rounds.
METHODS = {
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, {}),
    "gptq": (_gptq, _GPTQ, {"symmetric": True}),
    "gptq-desc-act": (_gptq, _GPTQ | {"desc_act": True}, {"shuffled": True}),
    "gptq-v2-8-bit": (
        lambda *given: _gptq(*given, less=0),
        _GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        {"bits": 8, "group": 0},
    ),
    "w4a16": (_packed, compressed("pack-quantized", 4), {"symmetric": True}),
    "w4a16-asymmetric": (_packed, compressed("pack-quantized", 4), {"shuffled": True}),
    "w8a8": (_int8, compressed("int-quantized", 8), {"bits": 8, "group": 0, "symmetric": True}),
}


def _rounded(weight, bits=4, group=32, symmetric=False, shuffled=False):
    inputs, middle = weight.shape[1], 1 << bits - 1
    group_of = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // (group or inputs)
    tops = [weight[:, group_of == n].abs().amax(1) for n in range(int(group_of.max()) + 1)]
    scales = (torch.stack(tops, 1) / (middle - 2)).half()
    zeros = middle + torch.randint(-1, 2, scales.shape) * (not symmetric)
    steps = (weight / scales[:, group_of]).round().long()
    return (steps + zeros[:, group_of], zeros, scales, group_of, bits), steps * scales.float()[
        :, group_of
    ]


def store_quantized(folder, method):
    write, config, rounding = METHODS[method]

    def rounded(weight):
        parts, values = _rounded(weight, **rounding)
        return write(*parts), values

    return store_narrow(folder, rounded, config)


def store_narrow(folder, write, config):
    """The first layer's keys stay floats. Returns the tensors that the result stands for.

    `write` gives a weight's tensors, and their values.
    """
    torch.manual_seed(0)
    values = {}

    def quantize(tensors):
        for name in [n for n in tensors if n.endswith("_proj.weight") and "0.self_attn.k" not in n]:
            parts, values[name] = write(tensors.pop(name).float())
            layer = name.removesuffix("weight")
            tensors |= {layer + part: each.contiguous() for part, each in parts.items()}

    edit_weights(folder, quantize)
    edit_json(folder / "config.json", quantization_config=config)
    return values


def as_fp8(weight, scale_name="weight_scale", per_output=False):
    scale = weight.abs().amax(1) / 448 if per_output else weight.abs().max() / 448
    codes = (weight / scale.view(-1, 1)).to(torch.float8_e4m3fn)
    parts = {"weight": codes, scale_name: scale, "input_scale": torch.tensor(0.1)}
    return parts, codes.float() * scale.view(-1, 1)


def _e2m1(weight, steps):
    """The nearest codes, two a byte, and their values. `steps` has one for each group."""
    steps = steps.repeat_interleave(weight.shape[1] // steps.shape[1], 1)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([sizes, -sizes])
    codes = ((weight / steps)[..., None] - values).abs().argmin(2)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), values[codes] * steps


def as_nvfp4(weight, inverted=False):
    scale = weight.abs().max() / (6 * 448)
    tops = weight.abs().unflatten(1, (-1, 16)).amax(2)
    factors = (tops / 6 / scale).to(torch.float8_e4m3fn)
    codes, values = _e2m1(weight, factors.float() * scale)
    parts = {"weight": codes, "weight_scale_2": scale, "input_scale": torch.tensor(0.1)}
    if inverted:
        parts = {"weight_packed": codes, "weight_global_scale": 1 / scale[None]}
        parts["input_global_scale"] = torch.ones(1)
    return parts | {"weight_scale": factors}, values


def as_mxfp4(weight):
    exponents = weight.abs().unflatten(1, (-1, 32)).amax(2).log2().floor() - 2
    codes, values = _e2m1(weight, 2**exponents)
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, values


def stack_experts(folder, outputs_axis, rename=lambda part: f".{part}"):
    """Joins each expert's gate and up along that axis of their tensors, and stacks the experts."""

    def stack(tensors):
        found = {}
        for name in list(tensors):
            if own := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)_proj\.(\w+)", name):
                found.setdefault((own[1], own[4]), {})[int(own[2]), own[3]] = tensors.pop(name)
        for (experts, part), each in found.items():
            numbers = range(len(each) // 3)
            pairs = [[each[n, "gate"], each[n, "up"]] for n in numbers]
            both = [torch.cat(p, outputs_axis) if p[0].dim() == 2 else p[0] for p in pairs]
            tensors[f"{experts}.gate_up_proj{rename(part)}"] = torch.stack(both)
            downs = [each[n, "down"] for n in numbers]
            tensors[f"{experts}.down_proj{rename(part)}"] = torch.stack(downs)

    edit_weights(folder, stack)
