"""Suites that time single passes, against the memory bandwidth of the same minute."""

import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from statistics import mean, median

from benchmarks import models, prompts
from benchmarks.engines import Foretell
from benchmarks.page import Table

PAUSE_SECONDS = 0.002  # in which the other version's threads stop spinning
WIDEST_STEP = 16  # rows; a draft's pass with more is its prefill


def passes(flags: Namespace) -> Iterator[Table]:
    """A pass of the target by its rows. With --baseline, the two versions take turns."""
    for model in models.chosen(flags, "1.7B-Q4_K_M", "3B-Q4_K_M", "1.7B-Q8_0", "1.7B"):
        with ExitStack() as stack:
            pythons = filter(None, (sys.executable, flags.baseline))
            versions = [stack.enter_context(model.load(each, draft=None)) for each in pythons]
            for length in flags.contexts:
                label = f"{model.label}, after {length:,} tokens"
                print(f"Timing {label}")
                yield from _by_rows(flags, label, versions, length)


def step(flags: Namespace) -> Iterator[Table]:
    """A draft's step in real answers: from the start of its pass to the start of the next."""
    for model in models.chosen(flags, "1.7B-Q4_K_M", "3B-Q4_K_M"):
        steps, bandwidths = [], []
        with model.load(draft=flags.draft or "auto") as engine:
            for case in prompts.built_in("explain", "code", "summarize"):
                timeline = engine.call("passes_of", case.text, flags.max_tokens)
                bandwidths.append(engine.call("bandwidth"))
                steps += [
                    own | {"next": following["start"]}
                    for own, following in pairwise(timeline)
                    if own["is_draft"] and own["rows"] <= WIDEST_STEP
                ]
        if not steps:
            print(f"No draft model took a step for {model.label}")
            continue
        alone, whole = (median(s[end] - s["start"] for s in steps) for end in ("end", "next"))
        size, bandwidth = median(each["bytes"] for each in steps), median(bandwidths)
        row = {
            "Target": model.label,
            "Steps": str(len(steps)),
            "Mean rows": f"{mean(each['rows'] for each in steps):.1f}",
            "Draft's MB": f"{size / 1e6:.0f}",
            "Its pass, ms": f"{alone * 1000:.2f}",
            "Whole step, ms": f"{whole * 1000:.2f}",
            "Of the bandwidth": f"{size / whole / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
        }
        yield Table("step", [row])


def _by_rows(
    flags: Namespace, label: str, versions: Sequence[Foretell], length: int
) -> Iterator[Table]:
    counts, (own, *others) = sorted({1, *flags.rows}), versions
    size, *_ = [each.call("fill_cache", length) for each in versions]
    seconds, bandwidths = defaultdict(list), []
    for repeat in range(flags.repeats or 9):
        bandwidths.append(max(each.call("bandwidth") for each in versions))
        for rows in counts:
            for each in versions[:: -1 if repeat % 2 else 1]:
                time.sleep(PAUSE_SECONDS)
                seconds[each, rows].append(each.call("pass_seconds", length, rows, repeat))

    share = _ratio([size / each for each in seconds[own, 1]], bandwidths)
    row = {"Model": label} | {str(n): f"{median(seconds[own, n]) * 1000:.1f}" for n in counts}
    row["One row, of the bandwidth"] = f"{share:.0%} of {median(bandwidths) / 1e9:.0f} GB/s"
    yield Table("passes", [row], "Milliseconds, by rows.")
    for other in others:
        gains = {str(n): f"{_ratio(seconds[other, n], seconds[own, n]):.2f}x" for n in counts}
        yield Table("passes over the baseline", [{"Model": label} | gains], is_published=False)


def _ratio(tops: Sequence[float], bottoms: Sequence[float]) -> float:
    """The median over the repeats, each of whose two figures were taken together."""
    return median(top / bottom for top, bottom in zip(tops, bottoms, strict=True))
