"""FP8, NVFP4 and MXFP4 checkpoints, against the same numbers in float32."""

import numpy as np
import pytest

from foretell import ForetellError
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec

import tiny
from scaled import FORMS, compressed, saved

TOKENS = tiny.random_tokens(12)


def logits_of(folder, **options):
    return tiny.chain_logits(
        Target.load(ModelSpec(folder, backend="native", **options)).model, TOKENS
    )


def error(values, expected):
    """For each token."""
    return np.linalg.norm(values - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("form", FORMS)
def test_the_weights_are_read_with_their_scales(form, tmp_path):
    expected = tiny.reference_logits(saved(tmp_path, *FORMS[form]), TOKENS)
    assert error(logits_of(tmp_path, weights="f32"), expected).max() < 1e-4
    # Rounding can tip a router's near tie, and that token then has another expert.
    assert np.median(error(logits_of(tmp_path), expected)) < 0.04


def test_stacked_experts_have_scales_of_their_own(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    built = saved(tmp_path, *FORMS["blocks"], experts | {"family": "qwen3_moe"})
    expected = tiny.reference_logits(built, TOKENS)
    assert error(logits_of(tmp_path, weights="f32"), expected).max() < 1e-4


@pytest.mark.parametrize(
    ("form", "bits"), [("blocks", 8.5), ("ModelOpt's NVFP4", 4.5), ("MXFP4", 4.25)]
)
def test_they_stay_small(form, bits, tmp_path):
    saved(tmp_path, *FORMS[form])
    matrices = Target.load(ModelSpec(tmp_path)).model.weights.matrices
    held = {
        8 * each.nbytes / p.outputs / p.inputs
        for p, each in matrices.items()
        if "up_proj" in p.name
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
