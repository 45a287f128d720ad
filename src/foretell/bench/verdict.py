"""Which drafter to use, and how sure the benchmark is of its gain."""

import statistics
from dataclasses import dataclass

from foretell.bench.run import Contender, Report


@dataclass(frozen=True)
class Verdict:
    draft: str  # the value for --draft
    speedup: float
    margin: float | None  # two standard errors, over prompts; None with only one

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and self.speedup - self.margin > 1


def verdict(report: Report) -> Verdict | None:
    """For the fastest drafter. None if there is none, or no answer was long enough to time."""
    judged = (_judge(report, each) for each in report.contenders[1:] if each.is_target)
    return max(filter(None, judged), key=lambda each: each.speedup, default=None)


def _judge(report: Report, contender: Contender) -> Verdict | None:
    """The error is the jackknife's: from the speed-ups with each prompt left out in turn."""
    rows = range(len(report.rows))
    speedup = report.figures(contender, rows).speedup
    if speedup is None:
        return None
    others = ([row for row in rows if row != left_out] for left_out in rows)
    partial = [report.figures(contender, each).speedup or speedup for each in others if each]
    margin = 2 * statistics.pstdev(partial) * (len(partial) - 1) ** 0.5 if partial else None
    return Verdict(contender.flag, speedup, margin)
