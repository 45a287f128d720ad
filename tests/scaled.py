"""Tiny checkpoints in FP8, NVFP4 and MXFP4, as their makers' tools write them."""

import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import families
import tiny

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(suffix, block=None, shape=None):
    """Scales differ by up to 8 times, so one in the wrong place would be seen."""

    def quantize(name, weights):
        rows, inputs = (
            size or whole for size, whole in zip(block or (0, 0), weights.shape[-2:], strict=True)
        )
        grid = (*weights.shape[:-2], -(-weights.shape[-2] // rows), -(-weights.shape[-1] // inputs))
        scales = weights.abs().max() / 448 * (1 + 7 * torch.rand(grid))
        wide = scales.repeat_interleave(rows, -2).repeat_interleave(inputs, -1)
        wide = wide[..., : weights.shape[-2], : weights.shape[-1]]
        small = (weights / wide).to(torch.float8_e4m3fn)
        stored = {name: small, name + suffix: scales if shape is None else scales.reshape(shape)}
        stored[name.replace(".weight", "") + ".activation_scale"] = torch.ones(())
        return stored, small.float() * wide

    return quantize


def nvfp4(packed, overall):
    def quantize(name, weights):
        spans, unit = weights.reshape(len(weights), -1, 16), weights.abs().max() / 6 / 448
        scales = (spans.abs().amax(-1) / 6 / unit).to(torch.float8_e4m3fn)
        steps = scales.float()[..., None] * unit
        codes = ((spans / steps)[..., None] - FP4).abs().argmin(-1)
        pairs = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8).reshape(len(weights), -1)
        stored = {name + packed: pairs, name + "_scale": scales}
        stored[name + overall] = 1 / unit[None] if packed else unit
        return stored, (FP4[codes] * steps).reshape(weights.shape)

    return quantize


def mxfp4(name, weights):
    """Random blocks, whose values are transformers' reading of them."""
    if weights.ndim != 3:
        return {name: weights}, weights
    count, inputs, rows = weights.shape
    blocks = torch.randint(256, (count, rows, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    stored = {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return stored, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def compressed(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float"} | weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


FORMS = {
    "one scale": (fp8("_scale_inv", shape=()), {"quant_method": "fp8", "weight_block_size": None}),
    "blocks": (fp8("_scale_inv", (48, 40)), {"quant_method": "fp8", "weight_block_size": [48, 40]}),
    "rows": (fp8("_scale", (1, 0)), compressed(strategy="channel")),
    "compressed blocks": (fp8("_scale", (48, 40)), compressed(block_structure=[48, 40])),
    "ModelOpt's NVFP4": (
        nvfp4("", "_scale_2"),
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ),
    "compressed NVFP4": (
        nvfp4("_packed", "_global_scale"),
        compressed(num_bits=4) | {"format": "nvfp4-pack-quantized"},
    ),
    "MXFP4": (
        mxfp4,
        {"quant_method": "mxfp4"},
        families.FAMILIES["gpt_oss"]
        | {"family": "gpt_oss", "intermediate_size": 96, "initializer_range": 0.05},
    ),
}


def saved(folder, quantize, settings, config=()):
    """Returns the model with the values that the folder holds."""
    torch.manual_seed(0)
    built = tiny.model(**SIZES | dict(config))
    tiny.save(built, folder)
    tensors = {}
    for name, parameter in built.named_parameters():
        stored = {name: parameter.data}
        if "_proj" in name:
            stored, parameter.data = quantize(name, parameter.data)
        tensors |= stored
    save_file(tensors, folder / "model.safetensors")
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return built
