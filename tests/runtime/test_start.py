"""A start imports only what it needs, and gives what transformers would."""

import json
import subprocess
import sys
import threading

import gguf
import pytest
import transformers

import foretell
from foretell.architectures.families import describe
from foretell.backends.native import weights
from foretell.checkpoints import reference, resolving
from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf.file import TYPES
from foretell.core.background import stop_if_abandoned
from foretell.core.cache_folder import CacheFolder
from foretell.runtime.building import Target
from foretell.runtime.engine import Engine
from foretell.runtime.siblings import Candidate
from foretell.runtime.sources import Source
from foretell.settings.spec import EngineConfig, ModelSpec
from foretell.text.plain import PlainTokenizer
from foretell.text.tokenizer import Tokenizer

import ggufs
import tiny

PROGRAM = """
import atexit, sys
from foretell.cli import main
atexit.register(lambda: print(*{name.partition(".")[0] for name in sys.modules}, file=sys.stderr))
main()
"""
CHAT = [{"role": "user", "content": "naïve 🦜  日本語 12345"}]


def started(*arguments):
    """What the command printed, and the packages that it imported."""
    words = [sys.executable, "-c", PROGRAM, *map(str, arguments)]
    ran = subprocess.run(words, input="", capture_output=True, text=True, check=True)
    return ran.stdout, set(ran.stderr.splitlines()[-1].split())


def test_the_overview_imports_no_part_of_the_engine():
    out, imported = started("-h")
    assert "Answer one prompt." in out
    assert imported.isdisjoint({"numpy", "huggingface_hub", "rich"})


@pytest.mark.parametrize("kind", ["folder", "GGUF"])
def test_a_native_model_imports_neither_torch_nor_transformers(
    kind, reference, target, tmp_path, command
):
    ggufs.save(reference, file := tmp_path / "tiny.gguf")
    model = target if kind == "folder" else file
    arguments = ("run", "-m", model, "--device", "cpu", "--max-tokens", 9, CHAT[0]["content"])
    out, imported = started(*arguments)
    assert imported.isdisjoint({"torch", "transformers", "fastapi"})
    assert out == command(*arguments).out
    assert len(CacheFolder("configs").files()) == (kind == "folder")


@pytest.fixture
def elsewhere(monkeypatch):
    """As if transformers had not been imported. Gives the questions put to it, answered here."""
    questions = []

    def ask(question):
        questions.append(question)
        name, stored, path = json.loads(question)
        config = reference.read_config(name, stored)
        words = reference.tokenizer_fields(reference.read_tokenizer(path, config))
        return json.dumps({"config": reference.config_fields(config), "tokenizer": words}).encode()

    monkeypatch.setattr(resolving, "sys", type("sys", (), {"modules": {}}))
    monkeypatch.setattr(resolving, "_ask", ask)
    return questions


def test_transformers_is_asked_again_only_if_a_file_changed_or_its_answer_is_damaged(
    elsewhere, reference, tmp_path
):
    folder = tiny.save(reference, tmp_path)
    described = [describe(Source.find(folder).origin) for _ in range(2)]
    assert (len(elsewhere), described[0]) == (1, described[1])
    tiny.edit_json(tmp_path / "tokenizer_config.json", eos_token="<s>")
    assert Source.find(folder).tokenizer.inner.eos_token_id == tiny.START
    for each in CacheFolder("configs").files():
        each.path.write_bytes(each.path.read_bytes().replace(b"<s>", b"<t>"))
    assert Source.find(folder).tokenizer.inner.eos_token == "<s>"
    assert len(elsewhere) == 3


@pytest.mark.parametrize("name", [tiny.SMOL, "openai-community/gpt2"])
def test_a_plain_tokenizer_does_as_the_one_of_transformers(name, published, elsewhere):
    folder = Folder.find(published(name, weights=False))
    own, theirs = Tokenizer.load(Checkpoint(folder)), Tokenizer.load(folder)
    assert isinstance(own.inner, PlainTokenizer)
    text = CHAT[0]["content"] + "".join(theirs.special_tokens.values())
    for special in (True, False):
        tokens = own.encode(text, special=special)
        assert tokens == theirs.encode(text, special=special)
        assert own.decode(tokens, special=special) == theirs.decode(tokens, special=special)
    for field in ("vocab_size", "eos_token_id", "bos_token", "special_tokens_map", "chat_template"):
        assert getattr(own.inner, field) == getattr(theirs.inner, field)
    assert own.special_tokens == theirs.special_tokens


def test_the_public_tokenizer_is_that_of_transformers_and_is_in_use(reference, tmp_path):
    ggufs.save(reference, file := tmp_path / "tiny.gguf")
    with foretell.load(file, draft=None) as llm:
        before = llm.generate(CHAT, max_tokens=1).stats.prompt_tokens
        assert isinstance(llm.tokenizer, transformers.PreTrainedTokenizerBase)
        assert (
            len(llm.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"])
            == before
        )
        llm.tokenizer.chat_template = "12" + llm.tokenizer.chat_template
        assert llm.generate(CHAT, max_tokens=1).stats.prompt_tokens == before + 2


def test_the_tensor_types_are_those_of_the_gguf_package():
    theirs = {kind.value: (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert TYPES.items() - theirs.items() <= {(43, ("F8_E4M3", 1, 1))}  # newer than the package
    assert len(TYPES) > 30


@pytest.fixture
def late(target, draft, monkeypatch):
    """A model whose automatic draft loads only once the event is set."""
    release, load = threading.Event(), Target.load_draft

    def slowly(*arguments):
        while not release.wait(0.01):
            stop_if_abandoned()
        return load(*arguments)

    monkeypatch.setattr(Source, "draft_candidates", lambda _: [Candidate(draft, 1e5)])
    monkeypatch.setattr(Target, "load_draft", slowly)
    monkeypatch.setattr("foretell.runtime.loaded._HEAD_START_SECONDS", 0)
    with Engine(EngineConfig(late_drafts=True)) as engine:
        yield engine.load(ModelSpec(target, device="cpu")), release
        release.set()


def test_a_late_draft_does_not_queue_behind_the_targets_passes(late, monkeypatch):
    (model, release), used, pack = late, [], weights.pack
    monkeypatch.setattr(weights, "pack", lambda *given: (used.append(given[0]), pack(*given))[1])
    release.set()
    shared = model.target.model.weights.processor
    assert model.registry.loaded(model.draft[0]).model.weights.processor is shared
    assert used
    assert shared not in used


def test_a_late_draft_joins_a_running_request(late, llm, monkeypatch):
    (model, release), asked = late, []
    options = {"max_tokens": 60, "ignore_eos": True, "logprobs": True}
    monkeypatch.setattr("foretell.engine.policy._catch_up", lambda *given: asked.append(1) or [])
    pieces = model.submit([model.request(tiny.TEXT, options)], lead=1)[0].pieces()
    assert next(pieces).tokens
    assert not asked
    release.set()
    assert len(model.draft) == 2
    *_, last = pieces
    assert asked
    assert last.result.logprobs == llm.generate(tiny.TEXT, **options).logprobs


def test_closing_does_not_wait_for_a_late_draft(late):
    model, _ = late
    model.close()
    assert not model.registry.prefixes
