import json
import shutil
from functools import partial
from itertools import count
from types import SimpleNamespace

import peft
import pytest
import transformers

import foretell
from foretell import DraftModel, ForetellError
from foretell.distill import training
from foretell.distill.trainer import Trainer
from foretell.distill.workspace import Workspace
from foretell.runtime.building import Target
from foretell.settings.spec import ModelSpec

import tiny
from families import FAMILIES

FILES = ["adapter_config.json", "adapter_model.safetensors", "foretell_draft.json"]
SELF = ("--draft", "self", "--draft-exit-layer", 1)


@pytest.fixture
def distill(command, target, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(f"question {number}" for number in range(200)))

    def run(*flags, output="out"):
        paths = ["--prompts", tmp_path / "in.txt", "-o", tmp_path / output]
        return command("distill", *paths, "-m", target, "--device", "cpu", *flags)

    return run


@pytest.fixture
def quick(distill):
    return lambda *flags, **names: distill(*SELF, "--limit", 6, "--max-tokens", 8, *flags, **names)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("kind", ["early exit", "another model"])
@pytest.mark.slow
def test_acceptance_rises_and_the_text_stays(distill, llm, reference, tmp_path, kind):
    blurred = tiny.save(tiny.blurred(reference, 0.4), tmp_path / "base")
    untuned = DraftModel("self", exit_layer=1, gamma=4)
    if kind == "another model":
        untuned = DraftModel(blurred, gamma=4)
    ran = distill(*(SELF if untuned.exit_layer else ("--draft", blurred)), "--max-tokens", 16)
    assert ran.status == 0
    assert "no better" not in ran.out
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == FILES

    unseen = [[{"role": "user", "content": f"question {n}"}] for n in range(300, 600, 15)]
    plain, before, after = (
        llm.generate_many(unseen, max_tokens=16, draft=draft)
        for draft in (None, untuned, DraftModel(tmp_path / "out", gamma=4))
    )
    assert [each.tokens for each in after] == [each.tokens for each in plain]
    assert sum(r.stats.accepted for r in after) > 1.3 * sum(r.stats.accepted for r in before)


@pytest.mark.slow
def test_parallel_teaches_a_draft_its_later_slots(distill, llm, reference, tmp_path):
    """A random model's later tokens follow no rule, so the draft learns two answers by heart."""
    base, questions = tiny.save(tiny.blurred(reference, 0.1), tmp_path / "base"), ["one", "two"]
    (tmp_path / "in.txt").write_text("\n".join(questions * 60))
    assert distill("--parallel", "--draft", base, "--max-tokens", 12, "--gamma", 4).status == 0
    record = json.loads((tmp_path / "out/foretell_draft.json").read_text())
    assert (record["format"], record["pard_token"]) == (2, tiny.VOCAB - 1)
    tiny.edit_json(tmp_path / "base/config.json", pard_token=tiny.VOCAB - 1)
    chats = [[{"role": "user", "content": each}] for each in questions]
    plain, before, after = (
        llm.generate_many(chats, max_tokens=12, draft=draft)
        for draft in (None, DraftModel(base, gamma=4), DraftModel(tmp_path / "out", gamma=4))
    )
    assert [each.tokens for each in after] == [each.tokens for each in plain]
    later = [sum(sum(r.stats.accepted_by_depth[1:]) for r in each) for each in (before, after)]
    assert later[1] > 2 * later[0] + 5


@pytest.mark.slow
def test_a_draft_with_another_tokenizer_learns_the_answers_as_text(
    distill, llm, reference, tmp_path
):
    other = tiny.save_mirrored(tiny.blurred(reference, 0.4), tmp_path / "base")
    assert distill("--draft", other, "--max-tokens", 12).status == 0
    unseen = [[{"role": "user", "content": f"question {n}"}] for n in range(300, 600, 15)]
    plain, before, after = (
        llm.generate_many(unseen, max_tokens=12, draft=draft)
        for draft in (None, DraftModel(other, gamma=2), DraftModel(tmp_path / "out", gamma=2))
    )
    assert [each.tokens for each in after] == [each.tokens for each in plain]
    assert sum(r.stats.accepted for r in after) > 1.3 * sum(r.stats.accepted for r in before)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_can_be_trained_and_then_drafts_natively(distill, tmp_path, family):
    built = tiny.model(family, **FAMILIES[family])
    base = tiny.save(built, tmp_path / "base")
    assert distill("--draft", base, "--limit", 4, "--max-tokens", 4).status == 0
    tokens = tiny.random_tokens(20)
    untuned = tiny.reference_logits(built, tokens)
    expected = tiny.reference_logits(
        peft.PeftModel.from_pretrained(built, tmp_path / "out"), tokens
    )
    draft, _ = Target.load(ModelSpec(base)).load_draft(DraftModel(tmp_path / "out", weights="f32"))
    assert draft.backend == "native"
    assert (
        abs(tiny.chain_logits(draft, tokens) - expected).max()
        < 1e-4
        < abs(untuned - expected).max()
    )


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_both_back_ends_and_peft_read_the_adapter_alike(distill, target, tmp_path, backend):
    distill("--draft", "self", "--draft-skip-layers", 1, "--limit", 6, "--max-tokens", 8)
    base = transformers.AutoModelForCausalLM.from_pretrained(target)
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    del base.model.layers[1]
    base.config.num_hidden_layers, base.config.use_cache = 2, False
    tokens = tiny.random_tokens(20)
    draft, _ = Target.load(ModelSpec(target, backend=backend)).load_draft(
        DraftModel(tmp_path / "out")
    )
    expected = tiny.reference_logits(adapted, tokens)
    assert tiny.chain_logits(draft, tokens) == pytest.approx(expected, abs=1e-4)
    with adapted.disable_adapter():
        assert abs(tiny.reference_logits(adapted, tokens) - expected).max() > 0.01


@pytest.mark.parametrize(
    ("owner", "method", "call", "flags"),
    [
        (Workspace, "save_progress", 3, []),
        (Trainer, "step", 7, []),
        (Trainer, "step", 7, ["--parallel"]),
        (Workspace, "finish", 0, []),
    ],
)
def test_a_killed_job_ends_as_an_unbroken_one_does(
    quick, tmp_path, monkeypatch, owner, method, call, flags
):
    quick = partial(quick, *flags)
    quick(output="whole")
    calls, original = count(), getattr(owner, method)

    def dying(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(training, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(owner, method, dying)
    assert quick().status != 0
    assert "other prompts or settings" in quick("--seed", 1).err
    assert quick().status == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    if method == "step":
        assert next(calls) == 3 * 5 + 1  # no step was taken twice


def test_the_seed_decides_the_adapter(quick, tmp_path):
    quick(), quick("--seed", 1, output="other")
    assert contents(tmp_path / "out")[FILES[1]] != contents(tmp_path / "other")[FILES[1]]


def test_minutes_bound_the_job(distill, monkeypatch):
    ticks = count()
    clock = SimpleNamespace(monotonic=lambda: next(ticks) / 5)
    monkeypatch.setattr("foretell.distill.workspace.time", clock)
    ran = distill(*SELF, "--minutes", 2, "--max-tokens", 8)
    assert ran.status == 0
    assert 90 < clock.monotonic() <= 120
    assert "Training on 180 answers" not in ran.err


def test_with_too_little_time_it_says_so_and_can_go_on(quick):
    assert "raise --minutes" in quick("--minutes", 0).err
    assert quick().status == 0


def test_it_says_when_the_adapter_is_no_better(distill):
    assert "no better" in distill("--draft", "self", "--limit", 4, "--max-tokens", 8).out


def test_training_can_go_on_from_an_adapter(quick, distill, tmp_path):
    quick(output="first")
    assert distill("--draft", tmp_path / "first", "--limit", 6, "--max-tokens", 8).status == 0
    first, second = (json.loads(contents(tmp_path / n)[FILES[2]]) for n in ("first", "out"))
    assert (second["base"], second["exit_layer"]) == ("self", 1)
    assert second["held_out"]["before"] == first["held_out"]["after"]


def test_other_contents_are_never_overwritten(quick, tmp_path):
    quick()
    shutil.copytree(tmp_path / "out", tmp_path / "theirs", ignore=lambda *_: FILES[2:])
    (tmp_path / "theirs/foretell_unfinished").mkdir()
    before = contents(tmp_path / "out"), contents(tmp_path / "theirs")
    assert "finished already" in quick().err
    assert "other prompts or settings" in quick("--seed", 1).err
    assert "holds something else" in quick(output="theirs").err
    assert "cannot write" in quick(output="in.txt").err
    assert (contents(tmp_path / "out"), contents(tmp_path / "theirs")) == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "must name one model"),
        (("--draft", "self+lookup"), "must name one model"),
        (("--draft", "self", "--draft-exit-layer", 9), "there are 3 layers"),
        (("--draft", "self", "--confidence", 0.5), "no part in training"),
        (("--draft", "self", "--max-context", 8), "maximum context length"),
    ],
)
def test_bad_input_is_refused_before_any_answer(distill, tmp_path, flags, cause):
    ran = distill(*flags)
    assert ran.status == 1
    assert cause in ran.err
    assert not any(path.read_bytes() for path in tmp_path.glob("out/*/*"))


def test_a_record_is_checked(quick, target, tmp_path, caplog):
    quick()
    folder = tmp_path / "out"
    with pytest.raises(ForetellError, match="its own adapter"):
        foretell.load(target, draft=DraftModel(folder, exit_layer=2))
    tiny.edit_json(folder / FILES[2], target="some/other")
    foretell.load(target, draft=folder).close()
    assert "trained to follow some/other" in caplog.text
    tiny.edit_json(folder / FILES[2], format=3)
    with pytest.raises(ForetellError, match="has format 3"):
        foretell.load(target, draft=folder)
