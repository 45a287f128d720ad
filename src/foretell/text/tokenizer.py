"""A transformers tokenizer and its chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from foretell.checkpoints.folder import Folder
from foretell.core.errors import ForetellError, explained

Message = Mapping[str, Any]
Prompt = str | Sequence[Message] | Sequence[int]


class Tokenizer:
    def __init__(self, name: str, inner: Any) -> None:
        self.name = name
        self.inner = inner
        with explained(f"the tokenizer of {name} does not work"):
            # The first call may reset truncation, which is not safe beside another thread.
            if not self.encode("a", special=False):
                raise ForetellError(f"{name} has no tokenizer files")

    @staticmethod
    def load(folder: Folder, config: Any = None) -> "Tokenizer":
        from transformers import AutoTokenizer

        with explained(f"cannot load the tokenizer of {folder.name}"):
            inner = AutoTokenizer.from_pretrained(
                folder.path, config=config, trust_remote_code=False
            )
        return Tokenizer(folder.name, inner)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.inner.chat_template)

    def encode(self, text: str, *, special: bool) -> list[int]:
        """`special` adds what the tokenizer puts around a text, such as a start token."""
        with explained("the text is not valid Unicode"):
            text.encode()
        return list(self.inner.encode(text, add_special_tokens=special, verbose=False))

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        if not self.has_chat_template:
            raise ForetellError(f"{self.name} has no chat template, so the prompt must be text")
        if not all(isinstance(m, Mapping) and isinstance(m.get("role"), str) for m in messages):
            raise ForetellError("every chat message must be a dictionary with a role")
        if not all("content" in m or "tool_calls" in m for m in messages):
            raise ForetellError("every chat message must have content")
        answering = not variables.get("continue_final_message")
        options = {"add_generation_prompt": answering, **variables, "tokenize": False}
        with explained("the chat template refused the messages"):
            return str(self.inner.apply_chat_template(list(map(dict, messages)), **options))

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        """Ids that only pad the output layer give no text."""
        return str(
            self.inner.decode(
                tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
            )
        )

    def check_same(self, draft: "Tokenizer") -> None:
        """Added tokens may differ: they can make a draft miss, but only rarely."""
        own, other = self.inner.get_vocab(), draft.inner.get_vocab()
        added = {*self.inner.get_added_vocab(), *draft.inner.get_added_vocab()}
        if any(token not in added for token, _ in own.items() ^ other.items()):
            raise ForetellError(
                f"the draft {draft.name} and the target {self.name} have different tokenizers; "
                'choose a draft from the same family, or "lookup", which needs no model'
            )
