"""Speculative decoding for open language models: the same text, several times faster."""

from importlib.metadata import version as _version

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
__version__ = _version("foretell")
