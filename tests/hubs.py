"""A hub's cache, filled by hand."""

import shutil
from pathlib import Path

from huggingface_hub import constants

COMMIT = "0" * 40


def use_own_stores(home, monkeypatch):
    """Of the hub, LM Studio and Ollama, also for subprocesses."""
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("HF_HUB_CACHE", str(home / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))


def store(name, *files):
    """As the hub's library does, with links to blobs. Returns the snapshot's folder."""
    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    snapshot = repository / "snapshots" / COMMIT
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(COMMIT)
    for file in files:
        (snapshot / file.name).symlink_to(
            shutil.copy(file, repository / "blobs" / f"of-{file.name}")
        )
    return snapshot
