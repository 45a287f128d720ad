"""Which draft is downloaded, if any, and what is refused for its size."""

import shutil
from pathlib import Path

import pytest

import foretell
from foretell import ForetellError
from foretell.runtime.catalog import cached_models
from foretell.runtime.siblings import Candidate
from foretell.runtime.sources import Source

import blocks
import ggufs
import heads
import hubs
import ollamas
import tiny
from handmade import write

SMALL = Candidate("owner/Small", 1e8, "other/Small-GGUF", "small:1b")
GENERAL = Candidate("owner/General", 1e7, "other/General-GGUF")
DFLASH = "z-lab/Qwen3.5-4B-DFlash"
GB = 10**9


@pytest.fixture
def model(hub, tmp_path, monkeypatch):
    """A GGUF target, whose drafts the hub has in both formats."""
    monkeypatch.setattr(Source, "draft_candidates", lambda _: [SMALL, GENERAL])
    for quantization in ("Q4_K_M", "Q8_0"):
        write(tmp_path / f"small/Small-{quantization}.gguf")
    hub.repositories = dict.fromkeys([SMALL.gguf, GENERAL.gguf], tmp_path / "small")
    return write(tmp_path / "target/m.gguf")


def chosen(target, **settings):
    with foretell.load(target, device="cpu", **settings) as llm:
        return llm.draft.removesuffix("+lookup")


def test_a_gguf_target_downloads_a_gguf_draft_of_about_its_own_bits(model, hub, target):
    assert (chosen(model), hub.asked) == (f"{SMALL.gguf}:Q8_0", {"Small-Q8_0.gguf"})
    ggufs.save(tiny.model(**ggufs.WIDE), model, ["Q4_0"])
    assert chosen(model) == chosen(target) == f"{SMALL.gguf}:Q8_0"  # now that it is here
    shutil.rmtree(hub.folder.parent / "home/hub")
    assert chosen(model) == f"{SMALL.gguf}:Q4_K_M"
    assert chosen(target, backend="torch") == SMALL.name


@pytest.mark.parametrize("store", ["hub", "gated", "LM Studio", "Ollama"])
def test_a_copy_on_this_machine_comes_before_any_download(model, hub, target, tmp_path, store):
    file = tmp_path / "small/Small-Q8_0.gguf"
    for tuned in ("someone/Small-tuned-GGUF", "someone/Tuned-Small-GGUF"):
        hubs.store(tuned, file)
    hubs.store("someone/Small-GGUF", write(tmp_path / "Small-Q2_K.gguf"))
    hubs.store("someone/Big-GGUF", model)
    assert cached_models()[0].draft == f"{SMALL.gguf}:Q8_0+lookup"
    if store == "hub":
        name = "third/owner_Small-GGUF:Q8_0"
        hubs.store(name.partition(":")[0], file)
    elif store == "gated":
        hubs.store(name := "maker/Small", *Path(target).iterdir())
        hub.repositories[name] = None
    elif store == "LM Studio":
        name = str(write(Path.home() / ".lmstudio/models/a/b/Small-Q6_K.gguf"))
    else:
        ollamas.pull("small:1b-base-q8_0", model=file)
        name = ollamas.pull("small:1b-instruct-q8_0", model=file)
    assert (chosen(model), hub.asked) == (name, set())
    listed = {each.name: each.draft for each in cached_models()}
    assert listed["someone/Big-GGUF:m.gguf"] == f"{name}+lookup"


def test_drafts_that_are_refused_cost_one_line(model, hub, caplog):
    hub.repositories |= {SMALL.gguf: None, SMALL.name: None}
    assert chosen(model) == f"{GENERAL.gguf}:Q8_0"
    (line,) = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert line.startswith(f"Drafting without {SMALL.gguf}:Q8_0")


def test_a_hub_that_fails_is_asked_once(model, hub, tmp_path):
    hubs.store(GENERAL.gguf, tmp_path / "small/Small-Q8_0.gguf")
    hub.status = 500
    assert (chosen(model), len(hub.requests)) == (f"{GENERAL.gguf}:Q8_0", 1)


def test_pull_says_each_size_before_it_downloads(model, hub, command):
    hub.repositories["owner/m-GGUF"] = model.parent
    hub.status, hub.failing = 403, "/resolve/"
    hub.sizes = {"m.gguf": 2 * 10**8, "model.safetensors": 3 * 10**8, "Small-Q8_0.gguf": 10**8}
    assert command("pull", "owner/m-GGUF").err.startswith("Downloading owner/m-GGUF (200.0 MB)\n")
    assert command("pull", "owner/m").err.startswith("Downloading owner/m (300.0 MB)\n")
    for draft in ("auto", f"{SMALL.gguf}:Q8_0"):
        said = command("pull", model, "--draft", draft).err
        assert said.startswith(f"Downloading {SMALL.gguf}:Q8_0 (100.0 MB) as the draft\n")


@pytest.fixture
def large(hub, tmp_path, monkeypatch):
    """A repository for a machine with 12 GB free."""
    sizes = {"BF16": 54, "Q4_K_M": 16, "Q3_K_M": 11, "UD-IQ2_M": 8, "Q2_K": 9}
    hub.sizes = {f"m-{kind}.gguf": size * GB for kind, size in sizes.items()}
    hub.sizes |= {"mmproj-F16.gguf": GB, "mtp-m-Q8_0.gguf": GB}
    for file in hub.sizes:
        hub.repositories["owner/m-GGUF"] = write(tmp_path / "large" / file).parent
    monkeypatch.setattr("foretell.runtime.sizes.free_memory", lambda: 12 * GB)
    monkeypatch.setattr("foretell.runtime.sizes.own_memory", lambda: 0)
    return "owner/m-GGUF"


@pytest.mark.parametrize("way", ["pull", "run", "batch"])
def test_a_file_that_would_not_fit_is_not_downloaded(large, hub, command, tmp_path, way):
    (prompts := tmp_path / "prompts.txt").write_text("hi")
    arguments = {"run": ["hi"], "batch": [prompts, "-o", tmp_path / "out.jsonl"]}.get(way, [])
    ran = command(way, *arguments, "-m", large)
    assert (ran.status, hub.asked) == (1, set())
    assert ran.err == (
        f"foretell: {large} is a download of 16.0 GB, which needs about 16.0 GB of memory, and "
        "12.0 GB is free; these would fit: Q2_K (9.0 GB), UD-IQ2_M (8.0 GB)\n"
    )


def test_pull_refuses_what_no_format_makes_fit_unless_forced(large, hub, command):
    hub.sizes["model.safetensors"] = 54 * GB
    assert "15.2 GB of memory even as q4" in command("pull", "owner/m").err
    assert not hub.asked
    hub.sizes["model.safetensors"], hub.status, hub.failing = 30 * GB, 403, "/resolve/"
    assert command("pull", "owner/m").err.startswith("Downloading")
    assert command("pull", large, "--force").err.startswith("Downloading")


def test_a_model_that_is_here_and_does_not_fit_names_the_forms_that_would(
    hub, tmp_path, monkeypatch
):
    built = tiny.model(**ggufs.WIDE)
    for kind in ("F32", "Q4_0"):
        ggufs.save(built, hub.folder / f"m-{kind}.gguf", [kind])
    folder = tiny.save(built, tmp_path / "wide")
    foretell.load("owner/m:F32", draft=None).close()
    monkeypatch.setattr("foretell.backends.machine.free_memory", lambda: 1_200_000)
    with pytest.raises(
        ForetellError, match=r"would fit: Q4_0 \(0.\d MB\), q4 weights \(0.\d MB\)$"
    ):
        foretell.load("owner/m:F32")
    with pytest.raises(ForetellError, match=r"is free; these would fit: q4 weights"):
        foretell.load(folder, device="cpu")


def test_a_block_head_comes_before_the_models_own_where_a_pass_has_room(hub, tmp_path):
    own = heads.Mtp(tmp_path / "Qwen3.5-4B")
    hub.repositories[DFLASH] = Path(blocks.DFlash(tmp_path, built=own.built).draft)
    assert [chosen(own.target, threads=count) for count in (2, 4)] == ["self:mtp", DFLASH]
    sparse = heads.Mtp(tmp_path / "experts/Qwen3.5-4B", "qwen3_5_moe_text")
    assert chosen(sparse.target, threads=4) == "self:mtp"


def test_a_block_head_is_downloaded_unasked_only_under_an_open_licence(hub, tmp_path, caplog):
    head = blocks.DFlash(tmp_path)
    target = shutil.move(head.target, tmp_path / "Qwen3.5-4B")
    hub.repositories[DFLASH], hub.licence = Path(head.draft), "cc-by-nc-4.0"
    assert (chosen(target), hub.asked) == ("lookup", set())
    assert f"without {DFLASH}: its licence is cc-by-nc-4.0" in caplog.text
    assert chosen(target, draft=DFLASH) == chosen(target) == DFLASH


def test_a_sibling_that_drafts_blocks_is_taken_where_a_pass_has_room(hub, target, monkeypatch):
    monkeypatch.setattr(Source, "draft_candidates", lambda _: [Candidate("Qwen/Qwen3-0.6B", 1e8)])
    assert chosen(target, threads=4) == chosen(target, threads=1) == "amd/PARD-Qwen3-0.6B"
    shutil.rmtree(hub.folder.parent / "home/hub")
    assert chosen(target, threads=1) == "Qwen/Qwen3-0.6B"
