"""Every feature, on a tiny random model of every family."""

import numpy as np
import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import foretell
from foretell import DraftModel, ForetellError
from foretell.architectures import families
from foretell.architectures.description import Head
from foretell.backends.layers import LayerChoice
from foretell.backends.native import _core
from foretell.core.protocols import Step
from foretell.core.tree import Tree
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec

import tiny
from families import FAMILIES, FULL, SLIDING, VARIANTS
from trees import check_trees

TOKENS = tiny.random_tokens(150)
MODELS = {name: (name, settings) for name, settings in FAMILIES.items()} | VARIANTS


def distance(model, expected, tokens=TOKENS):
    return np.abs(tiny.chain_logits(model, tokens) - expected).max()


@pytest.fixture(scope="module")
def saved(request, tmp_path_factory):
    family, settings = MODELS[request.param]
    built = tiny.model(family, **settings)
    return built, tiny.save(built, tmp_path_factory.mktemp(family), max_shard_size="200KB")


each_model = pytest.mark.parametrize("saved", MODELS, indirect=True)
each_family = pytest.mark.parametrize("saved", FAMILIES, indirect=True)


def test_every_family_is_tested():
    assert FAMILIES.keys() == families.FAMILIES.keys()


def test_the_decoder_numbers_its_taps_as_descriptions_do():
    assert (_core.BEFORE_NORM, _core.SCORED_OUTPUT) == (Head.BEFORE_NORM, Head.SCORED_OUTPUT)


@each_model
def test_logits_agree_with_transformers(saved, instruction_set, caplog):
    built, folder = saved
    assert distance(tiny.native(folder), tiny.reference_logits(built, TOKENS)) < 1e-4
    assert "does not use" not in caplog.text


@each_model
def test_hidden_states_agree_with_transformers(saved):
    built, folder = saved
    with torch.no_grad():
        expected = built(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    model, taps = tiny.native(folder), [len(expected) - 1, 0, 2]
    steps = [Step(model.new_cache(), Tree.chain(TOKENS[:count]), 1) for count in (7, 150)]
    logits = model.forward(steps, taps)[1]
    for tap in taps:
        np.testing.assert_allclose(logits.hidden[tap], expected[tap][0], atol=3e-4)
    assert logits.values.tobytes() == tiny.chain_logits(model, TOKENS)[-1].tobytes()


@each_family
def test_batched_trees_on_two_threads_have_the_bits_of_plain_decoding(saved, instruction_set):
    _, folder = saved
    check_trees(tiny.native(folder, "bf16"), tiny.native(folder, "bf16", threads=1), 0, 3)


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_that_four_bits_hold_lose_only_the_rounding_of_activations(family, tmp_path):
    built = tiny.model(family, **FAMILIES[family] | {"initializer_range": 0.04})
    linears = [each for each in built.modules() if isinstance(each, torch.nn.Linear | Conv1D)]
    matrices = [m.weight.data.T if isinstance(m, Conv1D) else m.weight.data for m in linears]
    stacks = [w.data for name, w in built.named_parameters() if ".experts." in name and w.ndim == 3]
    matrices += [each.T if family == "gpt_oss" else each for stack in stacks for each in stack]
    for weights in matrices:
        step = 2 ** (weights.std() / 3).log2().round()
        weights[:] = (weights / step).round().clamp(-7, 7) * step
        weights[:, ::32] = -8 * step  # which settles each group's scale
    folder, expected = tiny.save(built, tmp_path), tiny.reference_logits(built, TOKENS)
    for format in ("int8", "int4"):
        difference = tiny.chain_logits(tiny.native(folder, format), TOKENS) - expected
        errors = np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1)
        # Rounding can tip a router's near tie, and that token then has another expert.
        assert (
            1e-3
            < (np.median(errors) if "expert" in str(FAMILIES[family]) else errors.mean())
            < 0.05
        )


@each_family
def test_drafts_batches_and_cache_hits_change_no_bit(saved, tmp_path):
    built, folder = saved
    prompts = [tiny.random_tokens(300), TOKENS[:5]]
    options = {"max_tokens": 40, "logprobs": True, "ignore_eos": True, "temperature": 1, "seed": 3}
    with foretell.load(folder, draft=None, threads=1, backend="native") as llm:
        plain = [llm.generate(prompt, **options) for prompt in prompts]
    draft = DraftModel(tiny.save(tiny.blurred(built, 0.3), tmp_path), gamma=5)
    with foretell.load(folder, draft=[draft, "lookup"], threads=2, backend="native") as llm:
        results = llm.generate_many(prompts, **options)
        llm.generate(prompts[0], **options)
        again = llm.generate(prompts[0], **options)
    for result, expected in zip([*results, again], [*plain, plain[0]], strict=True):
        assert (result.tokens, result.logprobs) == (expected.tokens, expected.logprobs)
    tiny.assert_speculated(results[0])
    assert again.stats.cached_tokens == 299


@each_family
def test_an_adapter_gives_the_logits_of_peft(saved, tmp_path):
    built, folder = saved
    family, settings = MODELS[built.config.get_text_config().model_type]
    tuned = tiny.adapted(
        tmp_path,
        tiny.model(family, **settings),
        target_modules=["q_proj", "v_proj"] if "expert" in str(settings) else "all-linear",
        fan_in_fan_out=family == "gpt2",
    )
    expected = tiny.reference_logits(tuned, TOKENS)
    assert np.abs(expected - tiny.reference_logits(built, TOKENS)).max() > 0.05
    assert (
        distance(Target.load(ModelSpec(folder, adapter=tmp_path, backend="native")).model, expected)
        < 1e-4
    )


@each_model
def test_a_draft_that_skips_a_layer_is_the_same_on_both_back_ends(saved):
    built, folder = saved
    models = [
        Target.load(ModelSpec(folder, backend=b, device="cpu")).model for b in ("native", "torch")
    ]
    if getattr(built.config, "num_kv_shared_layers", 0):
        for model in models:
            with pytest.raises(ForetellError, match="none can be skipped"):
                model.sharing_weights(LayerChoice(None, (1,)), None)
        return
    skipped = 0 if models[0].is_recurrent else 1  # transformers needs an attention layer left
    native, other = (each.sharing_weights(LayerChoice(None, (skipped,)), None) for each in models)
    assert distance(native, tiny.chain_logits(other, TOKENS)) < 1e-4
    assert distance(native, tiny.reference_logits(built, TOKENS)) > 0.05


def test_longrope_takes_its_long_table_when_a_long_context_is_asked_for(tmp_path):
    built, tokens = tiny.model("phi3", **FAMILIES["phi3"]), tiny.random_tokens(450)
    folder = tiny.save(built, tmp_path)
    assert foretell.load(folder, backend="native").max_context == 400
    assert foretell.load(folder, backend="native", max_context=460).max_context == 460
    model = Target.load(ModelSpec(folder, backend="native", max_context=460)).model
    assert distance(model, tiny.reference_logits(built, tokens), tokens) < 1e-4


def test_a_mistral_config_with_layer_types_is_read_as_transformers_reads_it(tmp_path):
    folder = tiny.save(tiny.model("mistral", sliding_window=8, head_dim=16), tmp_path)
    tiny.edit_json(tmp_path / "config.json", layer_types=[FULL, SLIDING, FULL])
    built = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert distance(tiny.native(folder), tiny.reference_logits(built, TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("format", "error"), [("f32", 1e-5), ("f16", 0.005), ("bf16", 0.04), ("int8", 0.08)]
)
def test_gemmas_activations_may_pass_the_range_of_f16(tmp_path, instruction_set, format, error):
    built = tiny.model("gemma3_text", **FAMILIES["gemma3_text"])
    with torch.no_grad():
        for layer in built.model.layers:
            layer.mlp.up_proj.weight *= 3e4
            layer.post_feedforward_layernorm.weight += 1e5
            layer.post_attention_layernorm.weight += 1e5
        outputs = built(torch.tensor([TOKENS]), output_hidden_states=True)
    assert outputs.hidden_states[1].abs().max() > 4 * 65504
    expected = outputs.logits[0].numpy()
    logits = tiny.chain_logits(tiny.native(tiny.save(built, tmp_path), format), TOKENS)
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < error


def test_a_vocabulary_of_gemmas_size(tmp_path):
    built = tiny.model("gemma3_text", **FAMILIES["gemma3_text"], vocab_size=262_144)
    prompt = [262_143, 70_000, 5, 131_072]
    with foretell.load(tiny.save(built, tmp_path), draft=None, backend="native") as llm:
        assert llm.generate(prompt, max_tokens=6).tokens == tiny.reference_tokens(built, prompt, 6)
        sampled = {"max_tokens": 24, "temperature": 1, "top_p": 0.95, "seed": 1}
        plain = llm.generate(prompt, **sampled)
        drafted = llm.generate(prompt, draft=DraftModel("self", weights="int4", gamma=3), **sampled)
    assert drafted.tokens == plain.tokens
    assert max(plain.tokens) > 2**17
    tiny.assert_speculated(drafted)


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation=relu"),
        ("olmoe", {"clip_qkv": 8.0, "num_experts": 8}, "clip_qkv"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("granite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("olmo3", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("smollm3", {"architectures": ["SmolLM3ForTokenClassification"]}, "TokenClassification"),
    ],
)
def test_a_field_that_is_not_implemented_is_named(tmp_path, family, change, named):
    tiny.config(family, **FAMILIES[family]).save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "config.json", **change)
    with pytest.raises(ForetellError, match=f"does not implement.*{named}"):
        tiny.native(tmp_path)
