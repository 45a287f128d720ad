"""Against a hub of our own, on loopback."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants

import foretell
from foretell import ForetellError
from foretell.checkpoints.hub import RefusedModelError
from foretell.cli.pull import pull
from foretell.runtime.siblings import Candidate
from foretell.runtime.sources import Source

import tiny

NAME = "someone/model"


def tokens(name):
    with foretell.load(name, draft=None, device="cpu") as llm:
        return llm.generate("one two", max_tokens=5).tokens


def test_additional_chat_templates_are_fetched_and_other_folders_are_not(hub):
    for name in ("additional_chat_templates/tool_use.jinja", "onnx/config.json"):
        (hub.folder / name).parent.mkdir()
        (hub.folder / name).write_text("tools {{ messages[0].content }}")
    tools = [{"type": "function", "function": {"name": "f"}}]
    chat = [{"role": "user", "content": "hi"}]
    with foretell.load(NAME) as llm:
        result = llm.generate(chat, max_tokens=1, chat_template_kwargs={"tools": tools})
        assert result.stats.prompt_tokens == len("tools hi")
        assert llm.generate(chat, max_tokens=1).stats.prompt_tokens > len("tools hi")
    assert "onnx/config.json" not in hub.asked


@pytest.mark.parametrize("mood", ["offline", "stalled", "limited"])
def test_what_transformers_cached_loads_without_the_hub(hub, target, monkeypatch, caplog, mood):
    (hub.folder / "trainer_state.json").write_text("{}")  # which transformers never fetches
    huggingface_hub.snapshot_download(NAME, allow_patterns="config.json")
    cache = constants.HF_HUB_CACHE
    for loader in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        loader.from_pretrained(NAME, cache_dir=cache)
    hub.mood = mood
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", mood == "offline")
    monkeypatch.setattr("foretell.checkpoints.hub._PATIENCE_SECONDS", 0.3)
    timer = threading.Timer(20, hub.closing.set)  # a stalled hub gives up only then
    timer.start()
    assert tokens(NAME) == tokens(target)
    assert not hub.closing.is_set()
    timer.cancel()
    assert ("limiting the rate" in caplog.text) == (mood == "limited")


def test_an_automatic_draft_is_announced_and_never_waited_for(hub, target, monkeypatch, caplog):
    caplog.set_level("INFO", "foretell")
    monkeypatch.setattr(Source, "draft_candidates", lambda _: [Candidate(NAME, 1e8)])
    with monkeypatch.context() as impatient:
        impatient.setattr("foretell.checkpoints.hub._PATIENCE_SECONDS", 0.3)
        hub.mood = "stalled"
        assert foretell.load(target).draft == "lookup"
    assert "Downloading" not in caplog.text
    hub.mood = "well"
    assert foretell.load(target).draft == f"{NAME}+lookup"
    size = (hub.folder / "model.safetensors").stat().st_size
    assert f"Downloading {NAME} ({size / 1e6:.1f} MB) as the draft" in caplog.text


def test_pull_fetches_a_model_and_its_draft_for_use_offline(hub, monkeypatch):
    monkeypatch.setattr(Source, "draft_candidates", lambda _: [Candidate("someone/draft", 1e8)])
    pull(NAME)
    hub.mood = "limited"
    assert foretell.load(NAME).draft == "someone/draft+lookup"


def test_a_rate_limit_with_nothing_cached_is_named(hub):
    hub.mood = "limited"
    with pytest.raises(ForetellError, match="limiting the rate"):
        foretell.load(NAME)


@pytest.mark.parametrize(("status", "words"), [(404, "does not have"), (403, "does not let you")])
@pytest.mark.parametrize("failing", ["/api/", "/tree/", "config.json", "model.safetensors"])
def test_a_refusal_at_any_step_is_one_plain_line(hub, command, status, words, failing):
    hub.status, hub.failing = status, failing
    ran = command("pull", NAME)
    assert (ran.status, ran.err.count("\n") - ran.err.count("Downloading")) == (1, 1)
    assert f"the hub {words}" in ran.err
    assert NAME in ran.err
    assert "http" not in ran.err.lower()
    if failing in ("/api/", "/tree/"):
        assert not hub.asked


def test_what_the_hub_lacks_loads_only_if_its_weights_are_cached(hub, target):
    Source.find(NAME)  # which takes the small files alone
    hub.status, hub.failing = 404, "/api/"
    with pytest.raises(RefusedModelError):
        tokens(NAME)
    assert "model.safetensors" not in hub.asked
    hub.status = None
    pull(NAME)
    hub.status = 404
    assert tokens(NAME) == tokens(target)


def test_a_hub_that_is_broken_has_not_refused(hub):
    hub.status = 500
    with pytest.raises(ForetellError, match=r"answers with the HTTP status 500$") as raised:
        foretell.load(NAME)
    assert not isinstance(raised.value, RefusedModelError)


def test_a_refused_automatic_draft_is_done_without(hub, target, monkeypatch, caplog):
    monkeypatch.setattr(Source, "draft_candidates", lambda _: [Candidate(NAME, 1e8)])
    hub.status, hub.failing = 404, "/tree/"
    assert foretell.load(target).draft == "lookup"
    assert f"Drafting without {NAME}: the hub does not have {NAME}" in caplog.text


@pytest.mark.slow
def test_only_a_refusal_skips_a_test_that_needs_a_published_model(hub, tmp_path):
    hub.status, hub.failing = 404, "/refused/tree/"
    (tmp_path / "test_it.py").write_text(f"""
import foretell, huggingface_hub

def test_served(published): published("{NAME}")
def test_refused(published): published("someone/refused")
def test_undeclared(): foretell.load("{NAME}")
def test_offline(published, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    published("someone/other")
""")
    paths = os.pathsep.join([str(Path(tiny.__file__).parent), *sys.path])
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_OFFLINE": "0", "PYTHONPATH": paths}
    ran = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "published", "--tb=no"],
        cwd=tmp_path,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert "test_it.py::test_refused: the hub refuses someone/refused\n" in ran.stdout
    assert "FAILED test_it.py::test_undeclared" in ran.stdout
    assert "2 failed, 1 passed, 1 skipped" in ran.stdout


def test_a_new_commit_replaces_the_cached_one(hub, target, draft):
    assert tokens(NAME) == tokens(target)
    hub.folder, hub.commit = Path(draft), "2" * 40
    assert tokens(NAME) == tokens(draft)
    assert huggingface_hub.try_to_load_from_cache(NAME, "config.json").count(hub.commit)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_memory_is_checked_before_the_weights_are_fetched(hub, backend):
    tiny.edit_json(hub.folder / "config.json", vocab_size=2**21, hidden_size=6 * 2**16)
    with pytest.raises(ForetellError, match="GB of memory"):
        foretell.load(NAME, backend=backend, device="cpu")
    assert "model.safetensors" not in hub.asked
