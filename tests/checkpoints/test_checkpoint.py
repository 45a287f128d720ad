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
        ({"hidden_act": "mish"}, "hidden_act"),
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
class TestUnusedTensors:
    def add(self, folder, names, value=1):
        extra = {name: np.full(72, value, "f4") for name in names}
        save_file(load_file(folder / WEIGHTS) | extra, folder / WEIGHTS)

    @pytest.mark.parametrize(
        "name",
        [
            "model.layers.0.self_attn.q_proj.bias",
            "model.layers.0.self_attn.q_norm.weight",
            "model.layers.2.mlp.up_proj.weight_scale_inv",
            "model.embed_norm.weight",
            "lm_head.bias",
        ],
    )
    def test_one_that_would_change_the_text_is_refused(self, folder, backend, name):
        self.add(folder, [name])
        assert f"holds the tensor {name}," in refusal(folder, backend=backend)

    def test_a_last_layer_is_refused_unless_it_only_drafts(self, folder, backend):
        tiny.edit_json(folder / "config.json", num_hidden_layers=2)
        assert "model.layers.2." in refusal(folder, backend=backend)
        tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)
        assert foretell.load(folder, backend=backend, device="cpu").backend == backend

    def test_float8_weights_are_not_run_without_their_scales(self, folder, backend):
        tensors = load_file(folder / WEIGHTS)
        tensors[TENSOR] = (tensors[TENSOR] * 100).astype(ml_dtypes.float8_e4m3fn)
        save_file(tensors | {f"{TENSOR}_scale": np.float32([0.01])}, folder / WEIGHTS)
        if backend == "torch":
            assert f"{TENSOR}_scale" in refusal(folder, backend=backend)
            return
        scaled = tiny.chain_logits(tiny.native(folder), [1, 2, 3])
        save_file(tensors | {TENSOR: tensors[TENSOR].astype(np.float32) / 100}, folder / WEIGHTS)
        assert scaled == pytest.approx(tiny.chain_logits(tiny.native(folder), [1, 2, 3]), abs=0.1)

    def test_what_checkpoints_harmlessly_carry_changes_nothing(self, folder, backend, llm, caplog):
        attention = "model.layers.0.self_attn"
        self.add(folder, [f"{attention}.q_proj.bias"], value=0)
        self.add(
            folder,
            [
                *(f"{attention}.rotary_emb.{name}" for name in ("inv_freq", "cos_cached")),
                *(f"{attention}.{name}" for name in ("k_scale", "q_proj.input_scale")),
                "model.rotary_emb.inv_freq",
                "model.vision_model.embeddings.weight",
                "model.visual.blocks.0.attn.qkv.bias",
                "multi_modal_projector.linear_1.weight",
                "mtp.fc.weight",
                "model.mtp_layers.0.input_proj.weight",
                "v_head.summary.weight",
            ],
        )
        with foretell.load(folder, backend=backend, device="cpu") as other:
            tokens = other.generate("a", max_tokens=5).tokens
        assert tokens == llm.generate("a", max_tokens=5).tokens
        assert not caplog.messages

    def test_a_copy_of_tied_embeddings_is_no_fault(self, tmp_path, backend):
        built = tiny.model(tie_word_embeddings=True)
        tensors = load_file(Path(tiny.save(built, tmp_path)) / WEIGHTS)
        copy = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
        save_file(tensors | copy, tmp_path / WEIGHTS)
        with foretell.load(tmp_path, backend=backend, device="cpu") as llm:
            tokens = llm.generate([1, 2], max_tokens=5).tokens
        assert tokens == tiny.reference_tokens(built, [1, 2], 5)


def test_two_values_of_rope_theta_are_refused_unless_they_agree(folder, reference):
    tiny.edit_json(
        folder / "config.json", rope_theta=reference.config.rope_parameters["rope_theta"]
    )
    assert foretell.load(folder).backend == "native"
    tiny.edit_json(folder / "config.json", rope_theta=500.0)
    assert "rope_theta to 500.0, and to 10000.0" in refusal(folder)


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
    tiny.edit_json(folder / "config.json", hidden_act="mish")
    foretell.load(folder, backend="torch", device="cpu")
    assert not caplog.messages
    foretell.load(folder, device="cpu")
    (message,) = caplog.messages
    assert "runs on torch" in message
    assert "hidden_act=mish" in message
