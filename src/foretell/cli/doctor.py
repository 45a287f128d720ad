"""`foretell doctor`."""

import json
import os
import platform
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

import psutil
from huggingface_hub.constants import HF_HUB_CACHE

import foretell
from foretell.backends.machine import default_threads, free_memory
from foretell.backends.native import _core
from foretell.checkpoints.gguf import lm_studio, ollama
from foretell.cli.flags import JsonFlag
from foretell.core.cache_folder import CacheFolder
from foretell.core.checks import size_of

_PACKAGES = ("numpy", "transformers", "tokenizers", "huggingface_hub", "torch", "wgpu")


def doctor(as_json: JsonFlag = False) -> None:
    """Print what a bug report needs. It holds no key and no prompt, and nothing is sent."""
    physical, logical = psutil.cpu_count(logical=False), psutil.cpu_count()
    facts = {
        "foretell": foretell.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "packages": ", ".join(filter(None, map(_installed, _PACKAGES))),
        "instruction sets": ", ".join(_core.instruction_sets()),
        "cores": f"{physical} physical, {logical} logical, {default_threads()} used",
        "memory": f"{size_of(free_memory())} free of {size_of(psutil.virtual_memory().total)}",
        "gpus": _gpus(),
        "hub models": HF_HUB_CACHE,
        "ollama models": ", ".join(map(str, filter(os.path.isdir, ollama.roots()))),
        "lm studio models": ", ".join(map(str, filter(os.path.isdir, lm_studio.folders()))),
        "caches": str(CacheFolder().path.parent),
    }
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        print("\n".join(f"{name:18}{fact or 'none'}" for name, fact in facts.items()))


def _installed(package: str) -> str | None:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return None


def _gpus() -> str:
    if not find_spec("wgpu"):
        return "unknown without the gpu extra"
    from foretell.backends.gpu.device import adapters

    return "; ".join(adapter.summary for adapter in adapters())
