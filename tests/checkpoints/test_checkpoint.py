import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import foretell
from foretell import ForetellError

import tiny
from families import FULL

WEIGHTS, TENSOR = "model.safetensors", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(target, tmp_path):
    return Path(shutil.copytree(target, tmp_path / "model"))


def refusal(folder, **options):
    with pytest.raises(ForetellError) as caught:
        foretell.load(folder, device="cpu", **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("backend", ["native", "torch"])
class TestDamage:
    def test_a_truncated_file(self, folder, backend):
        (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-100])
        assert f"{WEIGHTS} of {folder} is damaged" in refusal(folder, backend=backend)

    def test_a_missing_shard(self, reference, tmp_path, backend):
        tiny.save(reference, tmp_path, max_shard_size="300KB")
        shard = sorted(tmp_path.glob("*.safetensors"))[1]
        shard.unlink()
        assert f"has no {shard.name}" in refusal(tmp_path, backend=backend)

    def test_a_missing_tensor_and_one_of_the_wrong_shape(self, folder, backend):
        tensors = load_file(folder / WEIGHTS)
        save_file(tensors | {TENSOR: np.zeros((3, 4), np.float32)}, folder / WEIGHTS)
        assert f"{TENSOR} of {folder} has shape (3, 4)" in refusal(folder, backend=backend)
        del tensors[TENSOR]
        save_file(tensors, folder / WEIGHTS)
        assert f"lacks the tensor {TENSOR}" in refusal(folder, backend=backend)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "tokenizer.json"])
@pytest.mark.parametrize("text", ["{", "[]"])
def test_a_damaged_json_file(folder, file, text):
    (folder / file).write_text(text)
    assert file.removesuffix(".json") in refusal(folder)


def test_configs_saved_with_a_byte_order_mark(folder, llm):
    for file in (folder / "config.json", folder / "generation_config.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    expected = llm.generate("a", max_tokens=5).tokens
    for backend in ("native", "torch"):
        assert foretell.load(folder, backend=backend).generate("a", max_tokens=5).tokens == expected


@pytest.mark.parametrize(("file", "named"), [("x.gguf", "GGUF"), ("pytorch_model.bin", "pickled")])
def test_other_weight_files_are_named_and_never_opened(folder, file, named):
    (folder / WEIGHTS).rename(folder / file)
    assert named in refusal(folder)
    assert named in refusal(folder / file)


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_a_quantized_checkpoint_is_named(folder, method):
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": method, "bits": 4})
    assert method.upper() in refusal(folder)


def test_remote_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    tiny.edit_json(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.C"})
    assert "'custom'" in refusal(folder)
    assert not (folder / "ran").exists()


def test_a_shard_outside_the_folder(folder):
    (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
    (folder / f"{WEIGHTS}.index.json").write_text(f'{{"weight_map": {{"a": "../{WEIGHTS}"}}}}')
    assert "outside its folder" in refusal(folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_act": "relu2"}, "hidden_act"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "dynamic",
        ),
    ],
)
def test_a_field_that_the_engine_lacks_goes_to_torch_or_is_refused(folder, change, named):
    tiny.edit_json(folder / "config.json", **change)
    assert named in refusal(folder, backend="native")
    assert foretell.load(folder).backend == "torch"


def test_no_tokenizer_and_no_config(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert "tokenizer" in refusal(folder)
    (folder / "config.json").unlink()
    assert "has no config.json" in refusal(folder)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(
    ("tensor", "dtype", "options"),
    [
        (TENSOR, np.float32, {"weights": "int8"}),
        (TENSOR, np.float16, {"weights": "int4"}),
        (TENSOR, ml_dtypes.bfloat16, {}),
        (TENSOR, np.float32, {"backend": "torch"}),
        ("lm_head.weight", np.float32, {"weights": "f16"}),
        ("model.embed_tokens.weight", ml_dtypes.bfloat16, {}),
        ("model.norm.weight", np.float32, {}),
    ],
)
def test_weights_that_are_not_finite(folder, tensor, dtype, options, value):
    tensors = {name: each.astype(dtype) for name, each in load_file(folder / WEIGHTS).items()}
    tensors[tensor].flat[-1] = value
    save_file(tensors, folder / WEIGHTS)
    message = refusal(folder, **options)
    assert tensor.removesuffix(".weight") in message
    assert "not finite" in message


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_tensor_that_the_config_has_no_place_for_is_named(folder, backend, caplog):
    extra = ["model.layers.0.self_attn.q_proj.bias", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    save_file(load_file(folder / WEIGHTS) | {n: np.ones(72, "f4") for n in extra}, folder / WEIGHTS)
    foretell.load(folder, backend=backend, device="cpu")
    assert caplog.messages == [f"{folder} holds {extra[0]}, which its config does not use"]


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: "lm_head.weight" if "embed_tokens" in name else name,
        lambda name: name.removeprefix("model."),
    ],
    ids=["as the head alone", "by the base model"],
)
def test_tied_weights_however_they_were_saved(tmp_path, rename):
    built = tiny.model(tie_word_embeddings=True)
    tiny.save(built, tmp_path)
    tensors = load_file(tmp_path / WEIGHTS)
    save_file({rename(name): each for name, each in tensors.items()}, tmp_path / WEIGHTS)
    tokens = tiny.random_tokens(20)
    logits = tiny.chain_logits(tiny.native(tmp_path), tokens)
    assert np.abs(logits - tiny.reference_logits(built, tokens)).max() < 1e-4


@pytest.mark.parametrize("format", ["f32", "f16", "bf16"])
def test_tied_embeddings_have_the_bits_of_untied_ones(tmp_path, format, instruction_set):
    built = tiny.model(tie_word_embeddings=True)
    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[format]
    tied = tiny.save(built, tmp_path / "tied", dtype)
    built.config.tie_word_embeddings = False
    built.lm_head.weight = torch.nn.Parameter(built.lm_head.weight.clone())
    logits = [
        tiny.chain_logits(tiny.native(each), range(tiny.VOCAB)).tobytes()
        for each in (tied, tiny.save(built, tmp_path / "untied", dtype))
    ]
    assert logits[0] == logits[1]


@pytest.mark.parametrize("key", ["type", "rope_type"])
@pytest.mark.parametrize("family", ["llama", "olmo3"])
def test_rope_scaling_added_by_a_user_keeps_the_other_parameters(tmp_path, family, key):
    def parameters(own):
        plain = {"rope_type": "default", "rope_theta": 500.0}
        return {"rope_parameters": plain | own if family == "llama" else {FULL: plain | own}}

    settings = {"layer_types": [FULL] * 3} if family == "olmo3" else {}
    tiny.save(tiny.model(family, **settings, **parameters({})), tmp_path)
    scaling = {"factor": 4.0, "original_max_position_embeddings": 128}
    tiny.edit_json(tmp_path / "config.json", rope_scaling={key: "yarn", **scaling})
    meant = tiny.model(family, **settings, **parameters({"rope_type": "yarn", **scaling}))
    tokens = tiny.random_tokens(50)
    logits = tiny.chain_logits(tiny.native(tmp_path), tokens)
    assert np.abs(logits - tiny.reference_logits(meant, tokens)).max() < 1e-4


def test_falling_to_torch_on_a_cpu_is_said_in_one_line(folder, caplog):
    tiny.edit_json(folder / "config.json", hidden_act="relu2")
    foretell.load(folder, backend="torch", device="cpu")
    assert not caplog.messages
    foretell.load(folder, device="cpu")
    (message,) = caplog.messages
    assert "runs on torch" in message
    assert "hidden_act=relu2" in message
