"""A folder's config and tokenizer, without importing transformers, which would import torch.

Another process asks transformers, and its answer is kept in the user's cache folder. What has no
answer that way, such as a damaged file, is left to transformers in this process.
"""

import json
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from foretell.checkpoints import reference
from foretell.checkpoints.folder import digest_of
from foretell.core.cache_folder import CacheFolder

_READ = (
    "*config.json",
    "*token*.json",
    "*.model",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "*.jinja",
)


def resolved(name: str, stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """It has the fields of the "config" and of the "tokenizer" at `path`, where it has them."""
    if sys.modules.get("transformers"):  # then asking it costs nothing
        return {}
    files = [Path(reference.__file__), *sorted({f for each in _READ for f in path.glob(each)})]
    question = json.dumps([name, stored, str(path)]).encode()
    key = (question, version("transformers"), version("tokenizers"), digest_of(files))
    answer = CacheFolder("configs").remembered("resolved", key, lambda: _ask(question))
    return dict(json.loads(answer or b"{}"))


def _ask(question: bytes) -> bytes:
    with suppress(OSError, subprocess.CalledProcessError):
        command = [sys.executable, "-P", "-m", "foretell.checkpoints.resolving"]
        return subprocess.run(command, input=question, capture_output=True, check=True).stdout
    return b""


def _answer() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]
    out, sys.stdout = sys.stdout, sys.stderr
    name, stored, path = json.load(sys.stdin)
    answer: dict[str, Any] = {}
    with suppress(Exception):
        config = reference.read_config(name, stored)
        answer["config"] = reference.config_fields(config)
        answer["tokenizer"] = reference.tokenizer_fields(
            reference.read_tokenizer(Path(path), config)
        )
    json.dump(answer, out)


if __name__ == "__main__":
    _answer()
