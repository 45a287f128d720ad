"""FP8 and NVFP4 checkpoints, against the same numbers in float32."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from foretell import ForetellError
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec

import tiny

TOKENS = tiny.random_tokens(12)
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


def compressed(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float"} | weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


FORMS = {
    "one scale": (fp8("_scale_inv", shape=()), {"quant_method": "fp8", "weight_block_size": None}),
    "blocks": (fp8("_scale_inv", (48, 40)), {"quant_method": "fp8", "weight_block_size": [48, 40]}),
    "rows": (fp8("_scale", (1, 0)), compressed(strategy="channel")),
    "compressed blocks": (fp8("_scale", (48, 40)), compressed(block_structure=[48, 40])),
    "ModelOpt's NVFP4": (nvfp4("", "_scale_2"), {"quant_method": "modelopt"}),
    "compressed NVFP4": (nvfp4("_packed", "_global_scale"), compressed(num_bits=4)),
}


def saved(folder, quantize, settings, **config):
    """Returns the model with the values that the folder holds."""
    torch.manual_seed(0)
    built = tiny.model(**SIZES | config)
    tiny.save(built, folder)
    tensors = {}
    for name, parameter in built.named_parameters():
        stored = {name: parameter.data}
        if "_proj" in name:
            stored, parameter.data = quantize(name, parameter.data)
        tensors |= stored
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return built


def logits_of(folder, **options):
    return tiny.chain_logits(
        Target.load(ModelSpec(folder, backend="native", **options)).model, TOKENS
    )


def error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("form", FORMS)
def test_the_weights_are_read_with_their_scales(form, tmp_path):
    expected = tiny.reference_logits(saved(tmp_path, *FORMS[form]), TOKENS)
    assert error(logits_of(tmp_path, weights="f32"), expected) < 1e-4
    assert error(logits_of(tmp_path), expected) < 0.04


def test_stacked_experts_have_scales_of_their_own(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    built = saved(tmp_path, *FORMS["blocks"], family="qwen3_moe", **experts)
    assert error(logits_of(tmp_path, weights="f32"), tiny.reference_logits(built, TOKENS)) < 1e-4


@pytest.mark.parametrize(("form", "bits"), [("blocks", 8.5), ("ModelOpt's NVFP4", 4.5)])
def test_they_stay_small(form, bits, tmp_path):
    saved(tmp_path, *FORMS[form])
    matrices = Target.load(ModelSpec(tmp_path)).model.weights.matrices
    held = {
        8 * each.nbytes / p.outputs / p.inputs for p, each in matrices.items() if "_proj" in p.name
    }
    assert held == {bits}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, "FP8 scales of shape"),
        (compressed(type="int"), "COMPRESSED-TENSORS weights"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "COMPRESSED-TENSORS weights"),
    ],
)
def test_what_needs_more_than_these_scales_is_refused(settings, message, tmp_path):
    saved(tmp_path, FORMS["blocks"][0], settings)
    with pytest.raises(ForetellError, match=message):
        logits_of(tmp_path)
