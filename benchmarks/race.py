"""Contenders take turns on each prompt, so that the machine's drift falls on all alike."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from benchmarks.engines import Answer, Case, Engine

WARM_UP_TOKENS = 16
PAUSE_SECONDS = 0.05  # in which the last engine's threads stop spinning


@dataclass
class Contender:
    name: str
    setting: str
    engine: Engine
    flash: str = ""  # a peer's flash attention
    answers: list[Answer] = field(default_factory=list)

    @property
    def speed(self) -> float:
        return decode_speed(self.answers)

    @property
    def prompt_speed(self) -> float:
        return sum(a.read for a in self.answers) / sum(a.prefill_seconds for a in self.answers)

    @property
    def seconds(self) -> float:
        return sum(answer.seconds for answer in self.answers)

    def same_text(self, other: "Contender") -> str:
        pairs = zip(self.answers, other.answers, strict=True)
        return f"{sum(own.output == theirs.output for own, theirs in pairs)}/{len(self.answers)}"


def decode_speed(answers: Sequence[Answer]) -> float:
    """Not a number if every answer ended with its first token."""
    decoded = sum(answer.decoded for answer in answers)
    return decoded / sum(answer.decode_seconds for answer in answers) if decoded else float("nan")


def warm_up(contenders: Iterable[Contender], case: Case) -> None:
    for contender in contenders:
        contender.engine.answer(case, WARM_UP_TOKENS)


def race(
    contenders: Sequence[Contender], cases: Sequence[Case], count: int, first: int = 0
) -> Iterator[Sequence[Case]]:
    """After each case, yields those that all have answered. Who begins moves on from `first`."""
    for turn, case in enumerate(cases):
        print(f"Prompt {turn + 1} of {len(cases)}: {case.task}")
        begins = (first + turn) % len(contenders)
        for each in (*contenders[begins:], *contenders[:begins]):
            time.sleep(PAUSE_SECONDS)
            each.answers.append(answer := each.engine.answer(case, count))
            print(
                f"  read {answer.read:4} in {answer.prefill_seconds:6.2f} s, "
                f"decoded {answer.decoded:3} in {answer.decode_seconds:5.2f} s "
                f"({decode_speed([answer]):5.1f} tok/s): {each.name}, {each.setting} {each.flash}"
            )
        yield cases[: turn + 1]
