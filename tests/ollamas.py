"""Ollama's store in the user's home, filled by hand."""

import hashlib
import json
from pathlib import Path


def store():
    return Path.home() / ".ollama/models"


def blob(value):
    """Of a file, bytes or JSON. Returns its digest."""
    data = value.read_bytes() if isinstance(value, Path) else value
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    digest = hashlib.sha256(data).hexdigest()
    (store() / "blobs").mkdir(parents=True, exist_ok=True)
    (store() / f"blobs/sha256-{digest}").write_bytes(data)
    return f"sha256:{digest}"


def manifest(config=(), **layers):
    """A tuple is several layers of one kind."""
    listed = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": blob(each)}
        for kind, value in layers.items()
        for each in (value if isinstance(value, tuple) else [value])
    ]
    return {"schemaVersion": 2, "config": {"digest": blob(dict(config))}, "layers": listed}


def pull(name, **layers):
    """As Ollama does before 0.40. Returns the name that loads it."""
    model, _, tag = name.partition(":")
    path = store() / "manifests/registry.ollama.ai/library" / model / (tag or "latest")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest(**layers)))
    return f"ollama:{name}"
