"""The prompts of a benchmark."""

from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from foretell.core.errors import ForetellError
from foretell.prompts.columns import Columns
from foretell.prompts.files import ANY_COLUMNS, open_prompts
from foretell.prompts.rows import Row, ToPrompt
from foretell.runtime.requests import RequestBuilder
from foretell.settings.options import Options, for_any_prompt

WARM_UP = "Describe how a bicycle's gears work, step by step."

_NOTICE = (
    "The town library will close on 3 March for repairs to its roof, which has leaked since the "
    "autumn storms. The work should take six weeks. Until it ends, books can be returned at the "
    "post office on Mill Street, and no late fees will be charged. The children's reading hour "
    "moves to the primary school hall and keeps its usual time, ten o'clock on Saturdays."
)

# Model-written, one for each kind of work.
_BUILT_IN = {
    "explain": "Why do the seasons change over the year?",
    "write": "Write a short story about a lighthouse keeper who finds a letter in a bottle.",
    "code": "Write a Python function that merges two sorted lists, with a docstring and a test.",
    "math": "A baker makes 14 trays of 12 rolls and sells all but 9. How many are sold? Explain.",
    "summarize": f"Summarize this notice for a resident in a hurry.\n\n{_NOTICE}",
    "extract": f"List every place, date and time in this notice as JSON.\n\n{_NOTICE}",
}


def load_cases(
    path: Path | None, limit: int | None, columns: Columns = ANY_COLUMNS, format: str | None = None
) -> list[Row]:
    if path is None:
        if columns.chosen or format:
            raise ForetellError("--column, --template and --format need --prompts")
        rows = (Row(line, text, task) for line, (task, text) in enumerate(_BUILT_IN.items(), 1))
        return spread(rows, limit)

    def checked(row: Row) -> Row:
        if row.error:
            raise ForetellError(f"{prompts.name}, line {row.line}: {row.error}")
        return row

    with open_prompts(path, columns, format) as prompts:
        return spread(map(checked, prompts), limit)


def check_cases(
    requests: RequestBuilder, rows: Sequence[Row], to_prompt: ToPrompt, options: Options
) -> None:
    # So a bad setting is not taken for a bad row.
    requests.build([0], for_any_prompt(options))
    for row in rows:
        try:
            requests.build(to_prompt(row.content), {**options, "response_format": None})
        except ForetellError as error:
            raise ForetellError(f"line {row.line}: {error}") from error


def spread(rows: Iterable[Row], limit: int | None) -> list[Row]:
    """The first `limit` rows, taken from each task in turn and left in the file's order."""
    tasks: dict[str | None, list[Row]] = {}
    for row in rows:
        if limit is None or len(tasks.get(row.task, ())) < limit:  # the rest are never held
            tasks.setdefault(row.task, []).append(row)
    in_turn = [row for row in chain(*zip_longest(*tasks.values())) if row]
    return sorted(in_turn[:limit], key=lambda row: row.line)
