"""Speculative decoding for open language models: the same text, several times faster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foretell.api import LLM, load
    from foretell.core.errors import AnswerError, ForetellError
    from foretell.core.results import Piece, Result, Stats
    from foretell.settings.drafts import DraftModel, Lookup

__all__ = [
    "LLM",
    "AnswerError",
    "DraftModel",
    "ForetellError",
    "Lookup",
    "Piece",
    "Result",
    "Stats",
    "load",
]


def __getattr__(name: str) -> Any:
    """Names are imported when first used, so that a command pays only for what it needs."""
    if name == "__version__":
        return import_module("importlib.metadata").version("foretell")
    if name in __all__:
        for module in ("core.errors", "core.results", "settings.drafts", "api"):
            if value := getattr(import_module(f"foretell.{module}"), name, None):
                return value
    raise AttributeError(f"module 'foretell' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
