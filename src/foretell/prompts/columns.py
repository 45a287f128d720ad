"""The columns of a file: those with a known meaning, and those that the user chose."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from foretell.core.errors import ForetellError

PROMPT_COLUMNS = ("messages", "prompt", "question", "turns", "conversations", "instruction")
ID_COLUMNS = ("id", "question_id", "custom_id")
_PLAIN_NAME = r"\w[\w .-]*"


class Unreadable(NamedTuple):
    """Stands for a row that could not be cut into its columns."""

    problem: str
    id: object = None


def column_key(name: object) -> str:
    """The same for "Max Tokens" and "max_tokens"."""
    return "_".join(str(name).casefold().replace("-", " ").split())


@dataclass(frozen=True)
class Columns:
    """Which of a file's columns the user asked for. Their case does not matter."""

    prompt: str | None = None
    template: str | None = None
    keep: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.prompt and self.template:
            raise ForetellError("give --column or --template, not both")
        if self.template is not None and not self.chosen:
            raise ForetellError('--template must name a column, as in "Classify: {text}"')

    @property
    def chosen(self) -> list[str]:
        """Those that make the prompt."""
        names = filter(None, re.findall(_placeholder(_PLAIN_NAME), self.template or ""))
        return [column_key(name) for name in ([self.prompt] if self.prompt else names)]

    def check(self, names: Sequence[str], where: str) -> None:
        """A table must have each column that is asked for, and one column of prompts, once."""
        usual = [] if self.chosen else [name for name in PROMPT_COLUMNS if name in names]
        listed = ", ".join(names)[:300]
        for name in (*self.chosen, *map(column_key, self.keep), *usual):
            if names.count(name) != 1:
                how_many = "more than one" if name in names else "no"
                raise ForetellError(f"{where} has {how_many} column {name}; it has {listed}")
        if not self.chosen and len(usual) != 1:
            raise ForetellError(f"{where} has {listed}; choose the prompts' column with --column")

    def filled(self, fields: Mapping[str, Any]) -> str:
        """The template, with a row's values. Other braces are text, unless they hold a column."""

        def value(match: re.Match[str]) -> str:
            if not match[1]:
                return match[0][0]
            if column_key(match[1]) not in fields:
                has = ", ".join(fields)
                raise ValueError(f"--template names {match[1]}, and this row has {has}")
            own = fields[column_key(match[1])]
            if isinstance(own, list | dict):
                return json.dumps(own, ensure_ascii=False, default=str)
            return "" if own is None else str(own)

        template = self.template or ""
        braced = re.findall(r"\{([^{}]+)\}", template)
        present = [re.escape(name) for name in braced if column_key(name) in fields]
        return re.sub(_placeholder(_PLAIN_NAME, *present), value, template)


def _placeholder(*names: str) -> str:
    return r"\{\{|\}\}|\{(" + "|".join(names) + r")\}"
