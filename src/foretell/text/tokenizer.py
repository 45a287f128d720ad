"""A transformers tokenizer and its chat template."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from foretell.checkpoints.folder import Folder
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.checkpoints.hub import VOCABULARIES
from foretell.core.errors import ForetellError, explained
from foretell.text import gguf
from foretell.text.limits import bounded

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


def _templates_of(model: Folder | GgufCheckpoint) -> str | dict[str, str] | None:
    return _templates_in(model) if isinstance(model, Folder) else gguf.templates(model.metadata)


def _read(model: Folder | GgufCheckpoint, config: Any) -> Any:
    if isinstance(model, GgufCheckpoint):
        return gguf.build(model.name, model.metadata)
    from transformers import AutoTokenizer

    # mistral-common's tokenizer, which transformers prefers if it is installed, has no chat
    # template and does not read control tokens in text.
    return AutoTokenizer.from_pretrained(
        model.path, config=config, trust_remote_code=False, mistral_format=False
    )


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
        model: Folder | GgufCheckpoint, config: Any = None, adapter: Folder | None = None
    ) -> "Tokenizer":
        """Trainers save beside an adapter the tokenizer and the template that it was trained with,
        so those come first."""
        own = adapter if adapter and any(map(adapter.holds, VOCABULARIES)) else model
        with explained(f"cannot load the tokenizer of {own.name}"):
            inner = _read(own, config)
            tuned = _templates_in(adapter) if adapter else None
            inner.chat_template = tuned or _templates_of(model) or inner.chat_template
        return Tokenizer(model.name, inner)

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
        answering = not variables.get("continue_final_message")
        options = {"add_generation_prompt": answering, **variables, "tokenize": False}
        with explained("the chat template refused the messages"):
            source = self.inner.get_chat_template(
                options.get("chat_template"), options.get("tools")
            )
            with bounded(source, self.name, len(messages)) as template:
                options["chat_template"] = template
                return str(self.inner.apply_chat_template(list(map(dict, messages)), **options))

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
