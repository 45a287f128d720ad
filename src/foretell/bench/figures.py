"""Runs, added up."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from foretell.core.results import Result, ratio


@dataclass(frozen=True)
class Figures:
    """Ratios of sums, so that a short answer weighs less than a long one."""

    prompts: int
    tokens_per_second: float | None
    speedup: float | None  # of decoding, over plain
    request_speedup: float | None  # with the prompt's time
    tokens_per_pass: float | None
    acceptance_rate: float | None
    acceptance_by_depth: list[float]  # where all the guesses above were accepted
    first_token_seconds: float
    same_as_plain: int


def _speed(results: Sequence[Result], *, with_prompt: bool = False) -> float | None:
    return ratio(
        sum(len(result.tokens) - (not with_prompt) for result in results),
        sum(r.stats.decode_seconds + with_prompt * r.stats.prefill_seconds for r in results),
    )


def add_up(results: Sequence[Result], plain: Sequence[Result]) -> Figures:
    def over_plain(*, with_prompt: bool) -> float | None:
        own, base = (_speed(each, with_prompt=with_prompt) for each in (results, plain))
        return own / base if own and base else None

    stats = [result.stats for result in results]
    offered = map(sum, zip_longest(*(s.offered_by_depth for s in stats), fillvalue=0))
    accepted = map(sum, zip_longest(*(s.accepted_by_depth for s in stats), fillvalue=0))
    return Figures(
        prompts=len(results),
        tokens_per_second=_speed(results),
        speedup=over_plain(with_prompt=False),
        request_speedup=over_plain(with_prompt=True),
        tokens_per_pass=ratio(
            sum(s.new_tokens - 1 for s in stats), sum(s.target_passes for s in stats)
        ),
        acceptance_rate=ratio(sum(s.accepted for s in stats), sum(s.drafted for s in stats)),
        acceptance_by_depth=[top / bottom for top, bottom in zip(accepted, offered, strict=True)],
        first_token_seconds=sum(s.prefill_seconds for s in stats) / len(stats),
        same_as_plain=sum(a.tokens == b.tokens for a, b in zip(results, plain, strict=True)),
    )
