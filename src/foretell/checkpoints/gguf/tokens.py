"""The tokens with a role in a GGUF file.

Its metadata names few of them and often gives them the wrong type. So, as in llama.cpp, they are
also found by their text.
"""

import re
from collections.abc import Mapping
from typing import Any

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # types of token

_ENDS = frozenset({
    "<|call|>", "<|calls|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>",
    "<|eot_id|>", "<|flush|>", "<|im_end|>", "<|return|>", "<|tool_response>", "<turn|>",
    "<end_of_turn>", "<end_of_utterance>", "<eos>", "<EOT>", "_<EOT>", "[EOS]", "[EOT]", "[e~[",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    # These end the middle of a file that is being filled in.
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<fim-repo>", "<|repo_name|>",
    "<reponame>", "<|file_sep|>",
})  # fmt: skip
# These are plain text in some vocabularies, as HTML's </s> is in Qwen's and Gemma's.
_ENDS_IF_CONTROL = frozenset({"</s>", "<PAD>", "[PAD]", "<REPO>"})
_INFILL = re.compile(r"<\|?(?:fim[-_]|code_)?(?:prefix|suffix|middle)\|>|<fim[-_]\w+>")
_MARKER = re.compile(r"<[^\s<>]*[A-Za-z][^\s<>]*>|\[/?[A-Z_]{2,}\]")
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where a file gives none
_STARTING = ("llama3", "llama-v3", "llama-bpe", "lfm2", "tekken")  # with a start token, by default


class Tokens:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self._own = own
        self.texts: list[str] = list(own["tokens"])
        stored = own["token_type"].tolist() if "token_type" in own else [NORMAL] * len(self.texts)
        templates = " ".join(stored_templates(metadata).values())
        self._markers = set(_MARKER.findall(templates))
        self._end_texts = _end_texts(set(self.texts)) | _ENDS_IF_CONTROL & self._markers
        self.types = [self._type(*each) for each in zip(self.texts, stored, strict=True)]

    def id_of(self, role: str) -> int | None:
        """`role` is as in the keys of the metadata, such as "bos"."""
        usual = _SENTENCEPIECE_IDS.get(role) if self._own.get("model") == "llama" else None
        given = (self._own.get(f"{role}_token_id"), usual)
        return next((id for id in given if isinstance(id, int) and 0 <= id < len(self.texts)), None)

    @property
    def ends(self) -> list[int]:
        named = {id for id in map(self.id_of, _ENDING_ROLES) if id is not None}
        listed = self._own.get("eos_token_ids", ())  # in Ollama's files
        named |= {int(id) for id in listed if 0 <= id < len(self.texts)}
        texts = self._end_texts | _ENDS_IF_CONTROL
        found = {
            id for id, text in enumerate(self.texts) if text in texts and self.types[id] == CONTROL
        }
        return sorted(named | found)

    @property
    def suppressed(self) -> list[int]:
        return [int(id) for id in self._own.get("suppress_tokens", ()) if 0 <= id < len(self.texts)]

    @property
    def start(self) -> int | None:
        """The token that goes before every prompt, if one does."""
        kind = self._own.get("model")
        usual = kind != "gpt2" or self._own.get("pre") in _STARTING
        # Gemma 4 needs it, though the first converters wrote that it does not.
        adds = kind == "gemma4" or self._own.get("add_bos_token", usual)
        return self.id_of("bos") if adds else None

    def _type(self, text: str, stored: int) -> int:
        if text in self._end_texts:
            return CONTROL
        if stored in (NORMAL, UNUSED) and _INFILL.fullmatch(text):
            return CONTROL
        return USER_DEFINED if stored in (NORMAL, UNUSED) and text in self._markers else stored


def stored_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The chat templates, by name."""
    prefix = "tokenizer.chat_template"
    return {
        key.removeprefix(prefix)[1:] or "default": value
        for key, value in metadata.items()
        if key.startswith(prefix) and isinstance(value, str)
    }


def _end_texts(texts: set[str]) -> set[str]:
    """Where a turn has several messages and ends with a token of its own, <|end|> closes one."""
    has_messages = texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}
    return (texts & _ENDS) - ({"<|end|>"} if has_messages else set())
