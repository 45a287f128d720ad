"""Every family on whatever adapter there is, which in CI is Mesa's software driver."""

import numpy as np
import pytest

import foretell
from foretell import DraftModel, ForetellError
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec

import ggufs
import tiny
from families import FAMILIES, VARIANTS
from trees import check_trees

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.slow]

TOKENS = tiny.random_tokens(24)
REFUSED = {
    "gemma4_text": "Description.side",
    "gemma4_unified_text": "value_norm",
    "gpt2": "Description.positions",
    "gpt_oss": "Attention.sinks",
    "granitemoehybrid": "Mamba",
    "lfm2": "ShortConv",
    "lfm2_moe": "ShortConv",
    "lfm3": "ShortConv",
    "nemotron_h": "Mamba",
}
MODELS = {name: (name, own) for name, own in FAMILIES.items() if name not in REFUSED}
MODELS |= {name: VARIANTS[name] for name in ("tied", "yarn")}
KINDS = ["llama", "gemma3_text", "qwen3_5_moe_text"]  # dense, with a window, and all the rest


def saved(name, folder):
    built = tiny.model(MODELS[name][0], **MODELS[name][1])
    return built, tiny.save(built, folder)


def on_gpu(path, **settings):
    return Target.load(ModelSpec(path, device="gpu", **settings)).model


def error(logits, expected):
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_as_near_to_transformers_as_the_cpus(name, tmp_path):
    built, folder = saved(name, tmp_path)
    expected = tiny.reference_logits(built, TOKENS)
    on_cpu = error(tiny.chain_logits(tiny.native(folder, cache="f16"), TOKENS), expected)
    assert error(tiny.chain_logits(on_gpu(folder), TOKENS), expected) < 1.5 * on_cpu < 0.01


@pytest.mark.parametrize(
    "kinds", [["Q4_K", "Q6_K", "Q5_K"], ["Q8_0", "Q4_0", "F16"], ["Q5_0", "BF16", "Q4_1", "Q5_1"]]
)
def test_a_gguf_file_is_as_near_to_its_numbers_as_on_the_cpu(kinds, tmp_path):
    built = ggufs.save(tiny.model(**ggufs.WIDE), tmp_path / "m.gguf", kinds)
    expected = tiny.reference_logits(built, TOKENS)
    on_cpu = tiny.chain_logits(Target.load(ModelSpec(tmp_path / "m.gguf")).model, TOKENS)
    model = on_gpu(tmp_path / "m.gguf")
    assert error(tiny.chain_logits(model, TOKENS), expected) < 1.2 * error(on_cpu, expected) < 0.05
    check_trees(model, model, 0, 1)


@pytest.mark.parametrize("name", KINDS)
def test_batched_trees_have_the_bits_of_plain_decoding(name, tmp_path):
    model = on_gpu(saved(name, tmp_path)[1], weights="int8")
    check_trees(model, model, 1, 2)


@pytest.mark.parametrize("name", KINDS)
def test_drafts_batches_chunks_and_cache_hits_change_no_bit(name, tmp_path):
    built, folder = saved(name, tmp_path / "target")
    prompts = [tiny.random_tokens(270), TOKENS[:5]]  # past a span of attention, and a submission
    options = {"max_tokens": 16, "logprobs": True, "ignore_eos": True, "temperature": 1, "seed": 3}
    with foretell.load(folder, draft=None, device="gpu") as llm:
        plain = [llm.generate(prompt, **options) for prompt in prompts]
    draft = DraftModel(tiny.save(tiny.blurred(built, 0.2), tmp_path / "draft"), gamma=3)
    with foretell.load(folder, draft=[draft, "lookup"], device="gpu") as llm:
        assert llm.backend == llm._model.registry.loaded(draft).model.backend == "gpu"
        results = llm.generate_many(prompts, **options)
        again = llm.generate(prompts[0], **options)
    for result, expected in zip([*results, again], [*plain, plain[0]], strict=True):
        assert (result.tokens, result.logprobs) == (expected.tokens, expected.logprobs)
    tiny.assert_speculated(results[0])
    assert again.stats.cached_tokens > 200


@pytest.mark.parametrize("family", REFUSED)
def test_the_rest_are_refused_by_name(family, tmp_path):
    tiny.config(family, **FAMILIES[family]).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ForetellError, match=f"does not implement .*{REFUSED[family]}"):
        on_gpu(tmp_path)
