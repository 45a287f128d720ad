"""A tokenizer that needs only the `tokenizers` library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers


@dataclass
class PlainTokenizer:
    """It has the part of a transformers tokenizer's interface that Foretell uses."""

    backend_tokenizer: tokenizers.Tokenizer
    special_tokens_map: dict[str, str]  # such as "bos_token"
    reference: Callable[[], Any]  # makes the transformers tokenizer that it stands for
    chat_template: str | dict[str, str] | None = None
    response_template: Any = None

    def __post_init__(self) -> None:
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.no_padding()
        self.added_tokens_decoder = self.backend_tokenizer.get_added_tokens_decoder()
        self.vocab_size = self.backend_tokenizer.get_vocab_size(with_added_tokens=False)
        self.bos_token, self.eos_token = map(
            self.special_tokens_map.get, ("bos_token", "eos_token")
        )
        self.eos_token_id = self.eos_token and self.backend_tokenizer.token_to_id(self.eos_token)

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    def get_added_vocab(self) -> dict[str, int]:
        return {each.content: token for token, each in sorted(self.added_tokens_decoder.items())}

    def encode(self, text: str, add_special_tokens: bool = True, **_: object) -> list[int]:
        # Only the method for a batch lets other threads run meanwhile.
        batch = self.backend_tokenizer.encode_batch_fast([text], False, add_special_tokens)
        return list(batch[0].ids)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False, **_: object) -> str:
        return str(self.backend_tokenizer.decode(list(tokens), skip_special_tokens))
