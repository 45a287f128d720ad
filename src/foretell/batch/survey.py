"""A first pass over the input, so that a job that cannot be done costs no model's time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from foretell.batch.fingerprints import all_of
from foretell.core.errors import ForetellError
from foretell.prompts.files import PromptFile
from foretell.prompts.rows import Row


@dataclass
class Survey:
    rows: PromptFile
    check: Callable[[Row], None]
    count: int = 0
    kept: dict[str, None] = field(default_factory=dict)  # the columns that answers will copy
    settings: set[str] = field(default_factory=set)  # that rows have of their own

    def read(self) -> Iterator[object]:
        """What decides each row's answer, for the job's fingerprint."""
        problem, usable, seen = None, False, set[str]()
        for row in self.rows:
            self.check(row)
            self.count += 1
            self.kept |= dict.fromkeys(row.kept)
            self.settings.update(row.settings)
            seen |= {name for name, value in row.kept.items() if value is not None}
            usable |= not row.error or bool(row.request)
            problem = problem or (row.error and f"line {row.line}: {row.error}")
            yield all_of(row)
        if not usable:
            raise ForetellError(f"{self.rows.name} has no row that can be answered; {problem}")
        if absent := self.kept.keys() - seen:
            raise ForetellError(f"no row of {self.rows.name} has the column {min(absent)} to keep")
