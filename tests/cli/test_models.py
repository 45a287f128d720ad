"""The models on this machine: parts of their names, deleting one, and changing to another."""

import json
from pathlib import Path

import pytest

from foretell.runtime import catalog
from foretell.runtime.catalog import cached_models, complete

import ggufs
import hubs
import tiny


@pytest.fixture
def stored(reference, target, tmp_path, monkeypatch):
    hubs.use_own_stores(tmp_path, monkeypatch)
    for name in ("someone/Tide-1B", "someone/Tide-1B-Instruct", "another/gpt2-tuned"):
        hubs.store(name, *Path(target).iterdir())
    files = [tmp_path / f"reef-{kind}.gguf" for kind in ("F32", "F16")]
    for file in files:
        ggufs.save(reference, file)
    return hubs.store("someone/Reef-GGUF", *files)


def names():
    return [each.name for each in cached_models()]


def test_a_unique_part_of_a_name_is_enough(stored, command):
    assert [complete(part) for part in ("instruct", "tide-1b", "GGUF:F16")] == [
        "someone/Tide-1B-Instruct",
        "someone/Tide-1B",
        "someone/Reef-GGUF:F16",
    ]
    assert [complete(name) for name in ("gpt2", "someone/Tide", "absent")] == [
        "gpt2",
        "someone/Tide",
        "absent",
    ]
    ran = command("run", "hi", "-m", "instr", "--max-tokens", 1)
    assert (ran.status, "Using someone/Tide-1B-Instruct" in ran.err) == (0, True)
    assert (
        "several names: someone/Reef-GGUF:F16, someone/Reef-GGUF:F32"
        in command("run", "hi", "-m", "reef").err
    )


def test_a_second_listing_opens_no_model_that_has_not_changed(stored, monkeypatch):
    first, opened, fields = cached_models(), [], catalog._fields
    monkeypatch.setattr(catalog, "_fields", lambda own: (opened.append(own.name), fields(own))[1])
    (stored / "reef-F16.gguf").resolve().write_bytes(b"GGUF")
    changed = [each.name for each in cached_models() if each not in first]
    assert opened == changed == ["someone/Reef-GGUF:F16"]


def test_rm_asks_first_and_deletes_only_that_model(stored, command, monkeypatch):
    before = names()
    assert "--yes" in command("rm", "GGUF:F16").err
    monkeypatch.setattr(
        "foretell.cli.rm.sys", type("sys", (), {"stdin": type("tty", (), {"isatty": lambda: True})})
    )
    assert "Delete someone/Reef-GGUF:F16" in command("rm", "GGUF:F16", stdin=b"n\n").err
    assert names() == before
    command("rm", "GGUF:F16", stdin=b"y\n")
    assert names() == [name for name in before if "F16" not in name]
    assert [blob.name for blob in (stored.parents[1] / "blobs").iterdir()] == ["of-reef-F32.gguf"]
    assert command("rm", "reef", "--yes").status == command("rm", "tide-1b", "-y").status == 0
    assert (names(), stored.parents[1].exists()) == (
        ["another/gpt2-tuned", "someone/Tide-1B-Instruct"],
        False,
    )


def test_rm_leaves_other_programs_stores_and_other_files_alone(
    stored, reference, command, tmp_path, target
):
    (file := tmp_path / ".lmstudio/models/owner/m/kelp.gguf").parent.mkdir(parents=True)
    ggufs.save(reference, file)
    assert "LM Studio" in command("rm", "kelp", "-y").err
    assert "not among" in command("rm", target, "-y").err
    assert (file.exists(), Path(target).exists()) == (True, True)


def test_a_chat_goes_on_with_another_model_or_keeps_its_own(target, command, tmp_path):
    other = tiny.save(tiny.model(seed=5), tmp_path / "other")
    broken = tiny.save(tiny.model(), tmp_path / "broken")
    Path(broken, "model.safetensors").write_bytes(
        Path(other, "model.safetensors").read_bytes().replace(b"q_proj", b"x_proj")
    )
    lines = f"hi\n/model /no/such\n/model {broken}\n/retry\n/model {other}\n/stats\n/clear\nhi\n"
    flags = ("--max-tokens", 8, "--draft", "none")
    ran = command("chat", "-m", target, *flags, stdin=lines.encode())
    assert ran.out.startswith(command("run", "hi", "-m", target, *flags).out)
    assert ran.out.endswith(command("run", "hi", "-m", other, *flags).out)
    assert (ran.err.count("foretell:"), f"{other}, with the draft" in ran.err) == (2, True)


@pytest.mark.parametrize("saved", [b"", b"\xef\xbb\xbf"], ids=["plain", "with a BOM"])
def test_a_chat_template_from_a_file_replaces_the_models(saved, target, command, tmp_path):
    file = tmp_path / "chat.jinja"
    file.write_bytes(saved + b"{% for m in messages %}\r\n{{ m.content }}!{% endfor %}\r\n")
    flags = ("-m", target, "--max-tokens", 1, "--json", "--chat-template", file)
    assert json.loads(command("run", "hi", *flags).out)["stats"]["prompt_tokens"] == len("hi!")
    for text in ("{% for m in messages %}", "Hello"):
        file.write_text(text)
        assert "as a chat template" in command("run", "hi", *flags).err
