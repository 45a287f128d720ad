import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import foretell
from foretell import ForetellError

import tiny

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
        ({"hidden_act": "gelu"}, "hidden_act"),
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
