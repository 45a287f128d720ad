"""A tokenizer and its chat template."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from foretell.checkpoints.checkpoint import Checkpoint
from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.hub import VOCABULARIES
from foretell.checkpoints.reference import read_tokenizer
from foretell.core.errors import ForetellError, explained
from foretell.text import gguf
from foretell.text.plain import PlainTokenizer
from foretell.text.templates import render

Message = Mapping[str, Any]
Prompt = str | Sequence[Message] | Sequence[int]


def _templates_in(folder: Folder) -> str | dict[str, str] | None:
    """A folder's chat template, or several by name, from wherever transformers has saved them."""
    files = {path.stem: path for path in folder.path.glob("additional_chat_templates/*.jinja")}
    if folder.holds("chat_template.jinja"):
        files["default"] = folder.path / "chat_template.jinja"
    named = {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
    for file in filter(folder.holds, ("tokenizer_config.json", "chat_template.json")):
        match None if "default" in named else folder.read_json(file).get("chat_template"):
            case str(template):
                named["default"] = template
            case list(templates):
                named = {each["name"]: each["template"] for each in templates} | named
            case dict(templates):
                named = templates | named
    return named["default"] if named.keys() == {"default"} else named or None


def _read(folder: Folder, model: Checkpoint | None) -> Any:
    """`model` may decide the tokenizer's class."""

    def reference() -> Any:
        return read_tokenizer(folder.path, model and model.reference_config)

    if not (fields := model and model.tokenizer_fields(folder)):
        return reference()
    backend = tokenizers.Tokenizer.from_str(fields.pop("backend"))
    return PlainTokenizer(backend, reference=reference, **fields)


class Tokenizer:
    def __init__(self, name: str, inner: Any) -> None:
        self.name = name
        self.inner = inner
        with explained(f"the tokenizer of {name} does not work"):
            # The first call may reset truncation, which is not safe beside another thread.
            if not self.encode("a", special=False):
                raise ForetellError(f"{name} has no tokenizer files")

    @staticmethod
    def load(
        model: Checkpoint | GgufCheckpoint | Folder, adapter: Folder | None = None
    ) -> "Tokenizer":
        """Trainers save beside an adapter the tokenizer and the template that it was trained with,
        so those come first. A mere folder need hold no config."""
        own = adapter if adapter and any(map(adapter.holds, VOCABULARIES)) else None
        with explained(f"cannot load the tokenizer of {(own or model).name}"):
            if isinstance(model, GgufCheckpoint):
                inner = _read(own, None) if own else gguf.build(model.name, model.metadata)
                templates = gguf.templates(model.metadata)
            else:
                folder, checkpoint = (
                    (model, None) if isinstance(model, Folder) else (model.folder, model)
                )
                inner, templates = _read(own or folder, checkpoint), _templates_in(folder)
            tuned = _templates_in(adapter) if adapter else None
            inner.chat_template = tuned or templates or inner.chat_template
        return Tokenizer(model.name, inner)

    def with_template(self, template: str) -> "Tokenizer":
        inner = copy.copy(self.inner)  # which may be the user's own
        inner.chat_template = template
        return Tokenizer(self.name, inner)

    def as_transformers(self) -> Any:
        """It is the one in use from then on, so that a change to it takes effect."""
        if isinstance(plain := self.inner, PlainTokenizer):
            whole = plain.reference()
            whole.chat_template = plain.chat_template
            whole.encode("a")
            self.inner = whole
        return self.inner

    @property
    def has_chat_template(self) -> bool:
        return bool(self.inner.chat_template)

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The tokens that `decode` leaves out."""
        added = self.inner.added_tokens_decoder.items()
        return {token: each.content for token, each in added if each.special}

    def encode(self, text: str, *, special: bool) -> list[int]:
        """`special` adds what the tokenizer puts around a text, such as a start token."""
        with explained("the text is not valid Unicode"):
            text.encode()
        return list(self.inner.encode(text, add_special_tokens=special, verbose=False))

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        if not self.has_chat_template:
            raise ForetellError(f"{self.name} has no chat template, so the prompt must be text")
        with explained("the chat template refused the messages"):
            variables = {**self.inner.special_tokens_map, **variables}
            return render(self.inner.chat_template, self.name, messages, variables)

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        """Ids that only pad the output layer give no text."""
        return str(
            self.inner.decode(
                tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
            )
        )

    def has_same_tokens(self, other: "Tokenizer") -> bool:
        """Added tokens may differ: they can make a draft miss, but only rarely."""
        added = {*self.inner.get_added_vocab(), *other.inner.get_added_vocab()}
        differing = self.inner.get_vocab().items() ^ other.inner.get_vocab().items()
        return all(token in added for token, _ in differing)
