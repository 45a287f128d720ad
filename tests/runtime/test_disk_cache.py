"""Prompts on disk change only time, and hold nothing that a user said."""

import errno
import os
import random
import shutil
import stat
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import foretell
from foretell import DraftModel
from foretell.backends.native import _core
from foretell.core import disk_prefixes
from foretell.core.cache_folder import CacheFolder
from foretell.runtime.engine import Engine
from foretell.settings.spec import EngineConfig, ModelSpec

import tiny
from families import FAMILIES, FULL, SLIDING

KINDS = {
    "dense": ("llama", {}),
    "window": ("ministral", {"sliding_window": 70, "layer_types": [SLIDING, FULL, SLIDING]}),
    "hybrid": ("qwen3_5_text", FAMILIES["qwen3_5_text"]),
}
OPTIONS = {"max_tokens": 12, "logprobs": True, "ignore_eos": True}


def letters(count, seed=0):
    return "".join(random.Random(seed).choices("abcdefgh", k=count))


SYSTEM = letters(700)
INSTRUCTIONS = len(f"[system]{SYSTEM}[user]") + 1  # a token for each byte, after the start token


def chat(question="Why?", system=SYSTEM):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    family, settings = KINDS[request.param]
    built = tiny.model(family, **{"head_dim": 16, "max_position_embeddings": 4096} | settings)
    folder, draft = tmp_path_factory.mktemp(request.param), tmp_path_factory.mktemp("draft")
    saved = SimpleNamespace(kind=request.param, folder=tiny.save(built, folder))
    saved.draft = tiny.save(tiny.blurred(built), draft)
    saved.cold = ask(saved.folder, disk_cache=False)
    return saved


@pytest.fixture(autouse=True)
def every_prefix_is_slow(monkeypatch):
    monkeypatch.setattr(disk_prefixes, "LEAST_SECONDS", 0)


def ask(folder, prompt=None, **settings):
    """In an engine of its own, as after a restart."""
    with foretell.load(folder, **{"draft": None, "disk_cache": "prefix"} | settings) as llm:
        return llm.generate(prompt or chat(), **OPTIONS)


def cached(result, cold):
    assert (result.tokens, result.logprobs) == (cold.tokens, cold.logprobs)
    return result.stats.cached_tokens


def stored():
    return [each.path for each in CacheFolder().files()]


def contents():
    return {path.name: path.read_bytes() for path in stored()}


def test_a_restart_reads_only_what_follows_the_instructions(model):
    assert ask(model.folder, chat("Another question")).stats.cached_tokens == 0
    assert cached(ask(model.folder), model.cold) == INSTRUCTIONS
    assert cached(ask(model.folder, disk_cache=False), model.cold) == 0


@pytest.mark.parametrize("cache", ["f16", "int8"])
def test_a_restart_between_two_turns_reads_only_the_new_one(model, cache):
    first = tiny.random_tokens(300)
    answer = ask(model.folder, first, disk_cache="all", cache=cache).tokens
    second = [*first, *answer, 1, 2, 3]
    cold = ask(model.folder, second, disk_cache=False, cache=cache)
    assert cached(ask(model.folder, second, disk_cache="all", cache=cache), cold) == 311


def test_a_turn_whose_answer_is_rewritten_resumes_after_the_users_message(model):
    ask(model.folder, chat(question := letters(200, 1)), disk_cache="all")
    later = [*chat(question), {"role": "assistant", "content": "?"}, chat("And?")[1]]
    cold = ask(model.folder, later, disk_cache=False)
    assert cached(ask(model.folder, later, disk_cache="all"), cold) >= INSTRUCTIONS + 200


def test_the_drafts_cache_is_restored_too(model, monkeypatch):
    draft, restored = DraftModel(model.draft, gamma=3), []
    first = ask(model.folder, draft=draft)
    restore = disk_prefixes.DiskPrefixes.restore

    def watched(disk, cache, *rest):
        shared = restore(disk, cache, *rest)
        restored.append(cache.length)
        return shared

    monkeypatch.setattr(disk_prefixes.DiskPrefixes, "restore", watched)
    again = ask(model.folder, draft=draft)
    assert cached(again, model.cold) == restored[0] == restored[1] == INSTRUCTIONS
    assert again.stats.accepted_by_depth == first.stats.accepted_by_depth
    tiny.assert_speculated(again)


def test_instructions_that_differ_near_their_end_reuse_what_precedes(model):
    def dated(day):
        return chat(system=f"{SYSTEM[:650]}{day}{SYSTEM[650:]}")

    before = len("[system]") + 651
    ask(model.folder, dated("Monday"))
    reused = [
        cached(ask(model.folder, dated(day)), ask(model.folder, dated(day), disk_cache=False))
        for day in ("Tuesday", "Friday")
    ]
    assert before - 128 <= reused[0] <= reused[1] == before
    assert reused[0] == before or model.kind != "dense"


def test_the_files_are_the_same_whatever_users_and_tools_said(model, command):
    def kept(*turns):
        shutil.rmtree(CacheFolder().path, ignore_errors=True)
        for turn in turns:
            flags = ("-m", model.folder, "--draft", model.draft, "--gamma", 2, "--max-tokens", 70)
            assert command("run", *flags, "--system", SYSTEM, turn).status == 0
        return contents()

    assert kept(letters(150, 1).upper(), "Who?") == kept("Why?") != {}
    for path in stored():
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "prompt",
    [
        SYSTEM,
        tiny.random_tokens(400),
        [{"role": "user", "content": SYSTEM}, *chat()],
        [{"role": "assistant", "content": SYSTEM}, *chat()],
    ],
    ids=["text", "tokens", "user first", "assistant first"],
)
def test_a_prompt_that_opens_with_no_instructions_is_not_kept(model, prompt):
    ask(model.folder, prompt)
    assert not stored()


def test_a_prefix_that_is_quick_to_read_is_not_kept(model, monkeypatch):
    monkeypatch.setattr(disk_prefixes, "LEAST_SECONDS", 1000)
    ask(model.folder)
    assert not stored()


def test_anything_that_changes_the_bits_is_a_miss(model, tmp_path, monkeypatch):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    ask(folder)
    assert ask(folder).stats.cached_tokens
    assert not ask(folder, weights="int8").stats.cached_tokens
    assert not ask(folder, cache="int8").stats.cached_tokens
    with monkeypatch.context() as patch:
        patch.setenv("FORETELL_ISA", _core.instruction_sets()[-1])
        assert not ask(folder).stats.cached_tokens or len(_core.instruction_sets()) == 1
    tiny.edit_json(folder / "config.json", rms_norm_eps=1e-3)
    assert not ask(folder).stats.cached_tokens
    weights = folder / "model.safetensors"
    status = weights.stat()
    weights.write_bytes(Path(model.draft, weights.name).read_bytes())
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not ask(folder).stats.cached_tokens


def test_an_adapter_that_changes_under_its_name_is_a_miss(tmp_path):
    base = tiny.save(tiny.model(max_position_embeddings=4096), tmp_path / "base")
    ask(base)
    for modules in (["q_proj"], ["v_proj"]):
        tiny.adapted(tmp_path / "lora", target_modules=modules)
        runs = [ask(base, adapter=tmp_path / "lora") for _ in range(2)]
        assert [cached(each, runs[0]) for each in runs] == [0, INSTRUCTIONS]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


DAMAGE = {
    "cut off": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "lengthened": lambda data: data + b"\0",
    "zeroed": lambda data: bytes(len(data)),
    "a token's bit": lambda data: flipped(data, 0),
    "a value's bit": lambda data: flipped(data, len(data) // 2),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_damage_is_a_miss_and_is_mended(model, damage):
    ask(model.folder)
    whole = contents()
    for path in stored():
        path.write_bytes(damage(path.read_bytes()))
    assert cached(ask(model.folder), model.cold) == 0
    assert cached(ask(model.folder), model.cold) == INSTRUCTIONS
    assert contents().keys() == whole.keys()


def test_with_any_one_file_lost_the_text_is_the_same(model):
    ask(model.folder)
    reused = set()
    for path in stored():
        path.unlink(missing_ok=True)
        reused.add(cached(ask(model.folder), model.cold))
    assert len(reused) > 1


def test_a_kill_during_a_write_leaves_no_litter(model):
    program = (
        "import os, pathlib, sys, foretell, foretell.core.disk_prefixes as disk\n"
        "llm = foretell.load(sys.argv[1], draft=None, disk_cache='prefix')\n"
        "disk.LEAST_SECONDS, pathlib.Path.replace = 0, lambda *_: os.kill(os.getpid(), 9)\n"
        f"llm.generate({chat()}, **{OPTIONS})"
    )
    assert subprocess.run([sys.executable, "-c", program, model.folder]).returncode == -9
    assert [path.suffix for path in stored()] == [".part"]
    assert cached(ask(model.folder), model.cold) == 0
    assert ".part" not in {path.suffix for path in stored()}


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def test_a_disk_that_refuses_is_a_miss_with_one_warning(model, code, monkeypatch, caplog):
    def refuse(*arguments, **named):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(*((Path, "replace") if code == errno.ENOSPC else (Path, "mkdir")), refuse)
    assert cached(ask(model.folder), model.cold) == 0
    assert caplog.text.count(os.strerror(code)) == 1
    assert not list(CacheFolder().path.glob("*"))


def test_others_may_write_and_clear_the_folder_meanwhile(model, command):
    program = (
        "import sys, time; from foretell.core.cache_folder import CacheFolder\n"
        "print(flush=True)\n"
        "for _ in range(600): [CacheFolder().remove(f.path) for f in CacheFolder().files()[::3]];"
        " time.sleep(0.02)"
    )
    results = []
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as clearing:
        clearing.stdout.readline()
        engines = [
            threading.Thread(target=lambda: results.extend(ask(model.folder) for _ in range(4)))
            for _ in range(2)
        ]
        for action in ("start", "join"):
            for each in engines:
                getattr(each, action)()
        clearing.kill()
    assert len([cached(each, model.cold) for each in results]) == 8


def test_another_scope_gets_a_miss(model):
    def reused(scope):
        with Engine(EngineConfig(disk_cache="prefix")) as engine:
            loaded = engine.load(ModelSpec(model.folder, draft=None))
            (job,) = loaded.submit([replace(loaded.request(chat(), OPTIONS), scope=scope)])
            result = job.result()
            loaded.close()
        return cached(result, model.cold)

    assert [reused(each) for each in (b"a", b"b", None, b"a")] == [0, 0, 0, INSTRUCTIONS]


def test_the_least_recently_used_go_first(model):
    first, second, third = (chat(system=letters(700, seed)) for seed in (1, 2, 3))
    ask(model.folder, first)
    limit = int(2.2 * sum(path.stat().st_size for path in stored()))
    for prompt in (second, first, third):
        ask(model.folder, prompt, disk_cache_size=limit)
    assert sum(path.stat().st_size for path in stored()) <= limit
    reused = [ask(model.folder, each).stats.cached_tokens for each in (first, third, second)]
    assert reused[0] == reused[1] == INSTRUCTIONS > reused[2]


def test_it_takes_at_most_half_of_the_free_space(model, monkeypatch):
    def usage(path):
        return SimpleNamespace(free=200_000 - sum(each.stat().st_size for each in stored()))

    monkeypatch.setattr(psutil, "disk_usage", usage)
    assert cached(ask(model.folder), model.cold) == 0
    assert 0 < sum(path.stat().st_size for path in stored()) <= 100_000


def test_a_cache_that_waits_for_a_slow_disk_gives_way_to_a_request(model, monkeypatch):
    write, first, second = CacheFolder.write, tiny.random_tokens(600), tiny.random_tokens(600, 1)
    with foretell.load(model.folder, draft=None) as llm:
        cold, need = (
            llm.generate(second, **OPTIONS),
            llm._model.target.model.new_cache().growth(640),
        )
    slow = threading.Event()
    monkeypatch.setattr(CacheFolder, "write", lambda *given: (slow.wait(0.02), write(*given)))
    with foretell.load(model.folder, draft=None, disk_cache="all", cache_memory=need * 1.4) as llm:
        llm.generate(first, **OPTIONS)
        assert cached(llm.generate(second, **OPTIONS), cold) == 0


def test_the_command_shows_and_clears_it(model, command):
    assert "No prompt is kept" in command("cache").out
    ask(model.folder)
    assert Path(model.folder).name in command("cache").out
    assert command("cache", "--clear").status == 0
    assert not list(CacheFolder().path.glob("*"))


def test_a_long_tool_loop_keeps_the_places_that_the_next_turn_needs(model):
    turns = chat(question := letters(100, 1))
    with foretell.load(model.folder, draft=None) as llm:
        for step in range(10):
            llm.generate(turns, **OPTIONS)
            call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
            turns += [
                {"role": "assistant", "content": letters(120, step), "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "c", "content": letters(60, step)},
            ]
        rewritten = [*chat(question), {"role": "assistant", "content": "?"}, chat("And?")[1]]
        cold = ask(model.folder, rewritten, disk_cache=False)
        assert cached(llm.generate(rewritten, **OPTIONS), cold) >= INSTRUCTIONS + 100
        assert cached(llm.generate(chat(), **OPTIONS), model.cold) >= INSTRUCTIONS
