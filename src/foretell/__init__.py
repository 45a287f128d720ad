"""Speculative decoding for Hugging Face models: the same text, several times faster."""

from importlib.metadata import version as _version

from foretell.api.drafts import DraftModel, Lookup
from foretell.api.llm import LLM, load
from foretell.core.errors import ForetellError
from foretell.core.results import Piece, Result, Stats

__all__ = ["LLM", "DraftModel", "ForetellError", "Lookup", "Piece", "Result", "Stats", "load"]
__version__ = _version("foretell")
