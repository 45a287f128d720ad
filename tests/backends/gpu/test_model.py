"""What a pass asks of the device, and what becomes of its faults."""

import subprocess
import sys

import numpy as np
import pytest
import wgpu

import foretell
from foretell import DraftModel, ForetellError
from foretell.backends.gpu.device import Buffer, Device, best_device
from foretell.backends.gpu.model import GpuModel
from foretell.backends.native.logits import NativeLogits
from foretell.core.protocols import Step
from foretell.core.sampling import Sampler, Sampling
from foretell.core.tree import Tree
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec

import fakes
import ggufs
import tiny
from families import FAMILIES

pytestmark = pytest.mark.usefixtures("gpu")

TOKENS = tiny.random_tokens(12)
OPTIONS = {"max_tokens": 8, "logprobs": True, "ignore_eos": True}


def on_gpu(path):
    return Target.load(ModelSpec(path, device="gpu")).model


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_a_pass_is_one_submission_of_eight_dispatches_a_layer(family, tmp_path, monkeypatch):
    model = on_gpu(tiny.save(tiny.model(family, **FAMILIES[family]), tmp_path))
    tiny.chain_logits(model, TOKENS)  # so that its pools have grown
    submissions, reads = (
        counted(monkeypatch, Device, "submit"),
        counted(monkeypatch, Buffer, "read"),
    )
    (logits,) = model.forward([Step(model.new_cache(), Tree.chain(TOKENS), 12)])
    draw = Sampler(Sampling(temperature=0.7, top_p=0.9), 1, 0, TOKENS).draw()
    logits.logprobs(3, logits.rank([3], [draw], 1)[0].tokens)
    assert (len(submissions), len(reads)) == (1, 1)
    assert len(submissions[0][1]) == 8 * 3 + 4  # the embeddings, a norm, the logits, their summary


def test_draws_from_a_summary_are_those_from_the_whole_row(tmp_path, monkeypatch):
    built = tiny.model(vocab_size=9000, num_hidden_layers=1, initializer_range=0.4)
    model = on_gpu(tiny.save(built, tmp_path))
    step, random = Step(model.new_cache(), Tree.chain(TOKENS), 12), np.random.default_rng(0)
    whole = NativeLogits(fakes.PROCESSOR, model.forward([step])[0].values)
    reads = counted(monkeypatch, Buffer, "read")
    for seed in range(20):
        choices = {"temperature": [0, 0.6, 1, 2], "top_k": [0, 0, 40], "top_p": [1, 0.9, 0.99]}
        choices |= {"min_p": [0, 0, 0.05], "repetition_penalty": [1, 1, 1.3, 0.8]}
        sampling = Sampling(**{k: v[random.integers(len(v))] for k, v in choices.items()})
        draws = [Sampler(sampling, seed, row, TOKENS).draw() for row in range(12)]
        (logits,), count = model.forward([step._replace(cache=model.new_cache())]), 1 + seed % 3
        rankings = logits.rank(range(12), draws, count)
        assert rankings == whole.rank(range(12), draws, count)
        tokens = rankings[5].tokens
        assert logits.logprobs(5, tokens) == pytest.approx(whole.logprobs(5, tokens), abs=1e-5)
    assert 20 < len(reads) < 20 + 0.5 * 20 * 12  # some rows were read whole, and most were not


def test_a_matrix_may_lie_in_several_buffers(tmp_path, gpu, monkeypatch):
    sizes = {"vocab_size": 40_000, "hidden_size": 96, "num_hidden_layers": 1}
    folder, tokens = tiny.save(tiny.model(**sizes), tmp_path), [39_999, 3, 20_000]
    expected = tiny.chain_logits(on_gpu(folder), tokens)
    monkeypatch.setattr(gpu, "largest_buffer", 6 << 20)
    model = on_gpu(folder)
    assert len(model.weights.head.shards) == 3
    assert tiny.chain_logits(model, tokens).tobytes() == expected.tobytes()


def test_pauses_for_memory_change_no_text_and_leak_no_slot(target):
    prompts = [tiny.random_tokens(count, count) for count in (60, 61, 62)]
    with foretell.load(target, draft=None, device="gpu") as llm:
        plain, model = llm.generate_many(prompts, **OPTIONS), llm._model.target.model
        budget = model.new_cache().growth(150)
        llm._model.forget(text=True)
        assert model.cache_bytes == 0
    draft = DraftModel("self", exit_layer=2, gamma=2)
    with foretell.load(target, draft=draft, device="gpu", cache_memory=budget) as llm:
        results = llm.generate_many(prompts, **OPTIONS)
        with pytest.raises(ForetellError, match="memory ran out"):
            llm.generate(tiny.random_tokens(200))
    assert [each.logprobs for each in results] == [each.logprobs for each in plain]


def test_a_draft_that_the_gpu_cannot_run_runs_on_the_cpu(tmp_path):
    built = ggufs.save(tiny.model(**ggufs.WIDE), tmp_path / "draft.gguf", ["IQ4_NL"])
    draft = DraftModel(tmp_path / "draft.gguf", gamma=2)
    with pytest.raises(ForetellError, match="does not implement IQ4_NL tensors"):
        on_gpu(draft.model)
    with foretell.load(tiny.save(built, tmp_path / "target"), draft=draft, device="gpu") as llm:
        assert llm._model.registry.loaded(draft).model.backend == "native"
        result = llm.generate(TOKENS, **OPTIONS)
        assert result.logprobs == llm.generate(TOKENS, draft=None, **OPTIONS).logprobs
    assert result.stats.accepted


def test_a_device_whose_rows_differ_is_refused(target, monkeypatch):
    forward = GpuModel.forward

    def uneven(model, steps):
        (logits,) = forward(model, steps)
        values = logits.values
        return [
            NativeLogits(fakes.PROCESSOR, np.nextafter(values, 9) if values[1:].size else values)
        ]

    monkeypatch.setattr(GpuModel, "forward", uneven)
    with pytest.raises(ForetellError, match="other logits in a tree than alone"):
        on_gpu(target)


def test_weights_that_do_not_fit_are_refused_with_their_size(target, gpu, monkeypatch):
    def refuse(**_):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left")

    monkeypatch.setattr(gpu.raw, "create_buffer", refuse)
    with pytest.raises(ForetellError, match=r"need [\d.]+ \w+, and .* had room for"):
        on_gpu(target)


def test_a_lost_device_fails_the_request_and_the_model_can_be_loaded_again(target):
    with foretell.load(target, draft=None, device="gpu") as llm:
        expected = llm.generate(TOKENS, **OPTIONS)
        best_device().raw.destroy()
        with pytest.raises(ForetellError, match="was lost or reset"):
            llm.generate(TOKENS[::-1], **OPTIONS)
    with foretell.load(target, draft=None, device="gpu") as llm:
        assert llm.generate(TOKENS, **OPTIONS).logprobs == expected.logprobs


@pytest.mark.skipif(sys.platform != "linux", reason="it hides Vulkan's drivers")
def test_a_machine_with_no_adapter_gets_one_line(target, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "/none")
    command = [sys.executable, "-m", "foretell", "run", "--device", "gpu", "-m", target, "hi"]
    ran = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert ran.returncode == 1
    assert ran.stderr == 'foretell: device is "gpu", but no GPU with a working driver was found\n'


def test_the_adapter_is_named_and_auto_stays_on_the_cpu(target, gpu, command):
    said = command("run", "--device", "gpu", "-m", target, "--max-tokens", 2, "hi").err
    assert f"runs on {gpu.name}" in said
    assert ("a software driver" in said) == gpu.is_software
    assert foretell.load(target, backend="native").backend == "native"
