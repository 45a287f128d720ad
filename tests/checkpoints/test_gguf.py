import json
import shutil
import tracemalloc

import gguf
import huggingface_hub
import numpy as np
import pytest

import foretell
from foretell import ForetellError
from foretell.architectures.families import GGUF_FAMILIES
from foretell.runtime.building import Target
from foretell.runtime.catalog import cached_models
from foretell.settings.spec import ModelSpec

import families
import ggufs
import handmade
import tiny

TOKENS = tiny.random_tokens(300)
CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def file(reference, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf"
    ggufs.save(reference, path)
    return path


def assert_agrees(path, built, **options):
    logits = tiny.chain_logits(Target.load(ModelSpec(path, **options)).model, TOKENS)
    np.testing.assert_allclose(logits, tiny.reference_logits(built, TOKENS), atol=3e-4)


def test_a_file_gives_its_checkpoints_text_as_target_and_as_draft(file, llm, target):
    expected = llm.generate(CHAT, max_tokens=30, logprobs=True)
    for model, draft in ((file, target), (file.parent, None), (target, str(file))):
        with foretell.load(model, draft=draft and foretell.DraftModel(draft, gamma=3)) as other:
            result = other.generate(CHAT, max_tokens=30, logprobs=True)
        assert result.text == expected.text
        assert result.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert bool(result.stats.accepted) == bool(draft)


def test_permuted_biases_a_tied_head_and_a_lora(tmp_path):
    built = tiny.model(attention_bias=True, tie_word_embeddings=True)
    ggufs.save(built, tmp_path / "m.gguf")
    assert_agrees(tmp_path / "m.gguf", built)
    adapted = tiny.adapted(tmp_path / "lora", built, target_modules=["q_proj", "k_proj"])
    assert_agrees(tmp_path / "m.gguf", adapted, adapter=tmp_path / "lora")


def test_families_name_their_tensors_as_the_gguf_package_does():
    agreed = set()
    for kind, architecture in gguf.MODEL_ARCH_NAMES.items():
        if architecture in GGUF_FAMILIES:
            table = gguf.get_tensor_name_map(kind, 1)
            for own, name in GGUF_FAMILIES[architecture].gguf_names.items():
                module = name.removesuffix(".weight").removesuffix(".bias")
                layers = ("", "model.layers.0.", "transformer.h.0.")
                for layer in ["backbone.layers.0."] if "nemotron" in architecture else layers:
                    if theirs := table.get_name(layer + own.removesuffix(".weight")):
                        assert theirs.removeprefix("blk.0.") == module, own
                        agreed.add(own)
    assert len(agreed) > 45


def test_llama3_scaling_as_a_tensor(tmp_path):
    built = tiny.model(rope_parameters=families.LLAMA3)
    divisors = 500.0 ** -(np.arange(0, 12, 2) / 12) / built.model.rotary_emb.inv_freq.numpy()
    ggufs.save(built, tmp_path / "m.gguf", tensors={"rope_freqs.weight": divisors})
    assert_agrees(tmp_path / "m.gguf", built)


@pytest.mark.parametrize("key", ["llama.rope.scaling.factor", "llama.rope.scale_linear"])
def test_linear_scaling_under_either_key(tmp_path, key):
    built = tiny.model(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4})
    ggufs.save(built, tmp_path / "m.gguf", metadata={key: 4.0})
    assert_agrees(tmp_path / "m.gguf", built)


def test_gemmas_norms_get_their_1_once(tmp_path):
    built = tiny.model(
        "gemma3_text", head_dim=16, query_pre_attn_scalar=16, sliding_window=8, num_hidden_layers=6
    )
    metadata = {"gemma3.attention.sliding_window": 8}
    ggufs.save(built, tmp_path / "m.gguf", architecture="gemma3", metadata=metadata)
    assert_agrees(tmp_path / "m.gguf", built)


def test_a_dense_granite_4_has_no_shared_expert(tmp_path):
    """The converter gives it the length of one all the same."""
    keys = {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 64}
    four = handmade.write(tmp_path / "4.gguf", architecture="granite", own=keys)
    three = handmade.write(tmp_path / "3.gguf", architecture="granite")
    assert handmade.logprobs(four) == handmade.logprobs(three)


def test_the_files_end_tokens_and_sampling_settings(reference, llm, tmp_path):
    tokens = llm.generate("a", max_tokens=9).tokens
    metadata = {
        "tokenizer.ggml.eot_token_id": tokens[4],
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 1,
    }
    ggufs.save(reference, tmp_path / "m.gguf", metadata=metadata)
    with foretell.load(tmp_path / "m.gguf", draft=None) as other:
        assert other.generate("a", max_tokens=9).tokens == tokens[: tokens.index(tokens[4]) + 1]
        assert other._model.requests.build("a", {}).sampling.temperature == 0.7


def test_a_split_file_from_any_part_and_a_missing_part(reference, tmp_path):
    parts = handmade.split(reference, tmp_path)
    assert_agrees(parts[-1], reference)
    with pytest.raises(ForetellError, match="one of 3 parts"):
        foretell.load(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[1].unlink()
    with pytest.raises(ForetellError, match=f"{parts[1].name} is missing"):
        foretell.load(parts[0])


def test_ollamas_and_lm_studios_models_are_found(reference, file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    first = handmade.split(reference, tmp_path / ".lmstudio/models/owner/m")[0]
    (store / "blobs").mkdir(parents=True)
    for name, tensors in (("seeing/4b", {"v.patch_embd.weight": [1]}), ("small/latest", None)):
        (manifest := store / "manifests/host/library" / name).parent.mkdir(parents=True)
        layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{name[:5]}"}
        manifest.write_text(json.dumps({"layers": [layer]}))
        ggufs.save(reference, store / f"blobs/sha256-{name[:5]}", tensors=tensors)
    listed = [(each.name, each.backend[:6]) for each in cached_models()]
    assert listed == [
        (str(first), "native"),
        ("ollama:seeing:4b", "native"),
        ("ollama:small:latest", "native"),
    ]
    for name in ("ollama:small", "ollama:seeing:4b"):
        assert_agrees(name, reference)
    with pytest.raises(ForetellError, match="no model absent"):
        foretell.load("ollama:absent")


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.type": "adapter"}, "is an adapter"),
        ({"general.type": "mmproj"}, "vision projector"),
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"tokenizer.ggml.model": "bert"}, "kind 'bert'"),
        ({"general.architecture": "novel"}, "architecture 'novel'"),
        ({"llama.block_count": 2**30}, "block_count"),
        ({"llama.block_count": 4}, "lacks the tensor blk.3"),
        ({"llama.block_count": 2}, "holds the tensor blk.2"),
        ({"llama.feed_forward_length": 64}, "has shape"),
        ({"llama.embedding_length": None}, "lacks llama.embedding_length"),
    ],
)
def test_a_file_that_is_no_usable_model_is_refused_by_its_cause(
    reference, tmp_path, metadata, cause
):
    ggufs.save(reference, tmp_path / "m.gguf", metadata=metadata)
    with pytest.raises(ForetellError, match=cause):
        foretell.load(tmp_path / "m.gguf")


@pytest.mark.parametrize("name", ["blk.1.ffn_down.scale", "blk.1.attn_q.bias", "output.bias"])
def test_a_tensor_that_nothing_would_apply_is_refused(reference, tmp_path, name):
    ggufs.save(reference, tmp_path / "m.gguf", tensors={name: [2]})
    with pytest.raises(ForetellError, match=f"holds the tensor {name},"):
        foretell.load(tmp_path / "m.gguf")


def test_nvfp4_is_multiplied_by_its_scale(tmp_path):
    path, scale = tmp_path / "m.gguf", {"blk.0.ffn_up.scale": [3]}
    built = ggufs.save(tiny.model(**ggufs.WIDE), path, ["NVFP4"], tensors=scale)
    built.model.layers[0].mlp.up_proj.weight.data *= 3
    tokens = tiny.random_tokens(12)
    expected = tiny.reference_logits(built, tokens)
    logits = tiny.chain_logits(Target.load(ModelSpec(path)).model, tokens)
    assert np.linalg.norm(logits - expected) < 0.04 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("architecture", "metadata", "cause"),
    [
        ("llama", {"prism.hadamard.version": 1}, "Hadamard"),
        ("granite", {"granite.rope.scaling.finetuned": False}, "without RoPE"),
        ("llama", {"general.architecture": "lfm2", "lfm2.attention.sliding_window": 8}, "window"),
    ],
)
def test_a_variant_of_a_family_is_refused(reference, tmp_path, architecture, metadata, cause):
    ggufs.save(reference, tmp_path / "m.gguf", metadata=metadata, architecture=architecture)
    with pytest.raises(ForetellError, match=cause):
        foretell.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"GGML" + data[4:], "not a GGUF file"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "version"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "claims"),
        (lambda data: data[:900], "past the end"),
        (lambda data: data[:-100], "output.weight runs past the end"),
        (lambda data: data[:-4] + b"\xff" * 4, "not finite"),
    ],
)
def test_a_damaged_file_is_refused_by_its_cause(file, tmp_path, edit, cause):
    (tmp_path / "m.gguf").write_bytes(edit(file.read_bytes()))
    with pytest.raises(ForetellError, match=cause):
        foretell.load(tmp_path / "m.gguf")


def test_a_mutated_file_runs_or_is_refused_in_little_memory(tmp_path):
    built = tiny.model(
        hidden_size=32, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1
    )
    ggufs.save(built, path := tmp_path / "m.gguf", ["Q8_0", "Q5_1"])
    data, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    places = [
        *range(data.index(b"tokenizer.ggml.tokens") + 50),
        *range(data.index(b"add_bos"), data.index(b"output.weight") + 99),
    ]
    foretell.load(path, draft=None).close()
    tracemalloc.start()
    for _ in range(250):
        mutated, at = bytearray(data), random.choice(places)
        size = random.choice([1, 4])
        mutated[at : at + size] = [random.choice([0, 2, 127, 255])] * size
        path.write_bytes(mutated)
        try:
            with foretell.load(path, draft=None, threads=1) as llm:
                llm.generate("a", max_tokens=2)
        except ForetellError:
            refused += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 100 < refused < 250
    assert peak < 50e6
