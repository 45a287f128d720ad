"""Runs every Python and shell example in the docs, with a tiny model in place of each real one."""

import asyncio
import re
import shlex
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvicorn

from foretell.checkpoints import hub
from foretell.runtime.catalog import CachedModel
from foretell.runtime.siblings import Candidate
from foretell.runtime.sources import Source

import ggufs
import tiny

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(language, code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (language, code) in enumerate(
        re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    )
    if language != "text"  # which shows a prompt or an output
]
FILES = {
    "questions.jsonl": '{"question": "one"}\n{"question": "two"}\n{"question": "three"}\n',
    "held-out.jsonl": '{"question": "four"}\n',
    "reviews.csv": "text,stars\nGood,5\nBad,1\n",
    "notes.md": "Teh tide.\n",
    "city.json": '{"enum": ["Lisbon"]}',
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Its context holds a list of tools, and its answers end soon."""
    folder, built = tmp_path_factory.mktemp("docs"), tiny.model(max_position_embeddings=2048)
    built.lm_head.weight.data[tiny.END] *= 3
    tiny.save(built, folder / "hub")
    ggufs.save(built, folder / "SmolLM3-3B-Q4_K_M.gguf")
    return folder


@pytest.fixture(autouse=True)
def stand_ins(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    file = Path(shutil.copy(models / "SmolLM3-3B-Q4_K_M.gguf", tmp_path))
    monkeypatch.setattr(hub, "snapshot", lambda *_: models / "hub")
    monkeypatch.setattr(hub, "has_weights", lambda *_: True)
    monkeypatch.setattr(hub, "cached_files", lambda *_: [{file.name: file}])
    monkeypatch.setattr("foretell.cli.launch.shutil", SimpleNamespace(which=lambda _: "/bin/true"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    listed = CachedModel(str(file), "llama", 1, "native", "lookup")
    monkeypatch.setattr("foretell.cli.serve_all.cached_models", lambda: [listed])
    monkeypatch.setattr(Source, "draft_candidates", lambda _: [Candidate(tiny.SMOL, 1e5)])


@pytest.mark.parametrize(("language", "code"), EXAMPLES)
def test_example(language, code, command, start, no_server, monkeypatch):
    if language == "python":
        if "127.0.0.1:8000" in code:
            code = code.replace("http://127.0.0.1:8000", start().url).replace('"local"', '"tiny"')
        exec(code, {"__name__": "example"})
        return
    assert language == "sh"
    # A server ends once it has started, and Ray's part, which test_ray.py runs, is done here.
    monkeypatch.setattr(uvicorn.Server, "main_loop", lambda _: asyncio.sleep(0))
    monkeypatch.setattr("foretell.cli.serve.serve_replicas", lambda _, build, *rest: build())
    monkeypatch.setattr(
        "foretell.cli.batch.answer_on_cluster", lambda _, begin, rows: begin()(rows)
    )
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for line in re.split(r"\n| && ", code.strip()):
        line, _, piped = re.sub(r"^cat (\S+) \| (.*)", r"\2 < \1", line).partition(" < ")
        match shlex.split(line):
            case ["foretell", name, *flags]:
                flags[:0] = {"serve": ["--port", 0], "launch": ["--port", no_server]}.get(name, [])
                ran = command(name, *flags, stdin=Path(piped).read_bytes() if piped else b"hi\n")
                assert (ran.status, "foretell:" in ran.err) == (0, False), ran.err
            case ["pip", "install", *_, package]:  # CI's own installation runs these
                assert package in (".", "dist/*.whl") or package.strip(".[]") in extras
            case ["pip", "wheel", *flags, "."]:
                assert f"pip wheel --quiet {shlex.join(flags)}" in (ROOT / ".ci/wheel").read_text()
            case ["docker", "build", *_]:  # no test has an engine to build with
                pass
            case ["docker", "run", *flags]:
                assert (
                    command("serve", "--port", 0, *flags[flags.index("foretell") + 1 :]).status == 0
                )
            case words:
                assert words == ["pytest"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
