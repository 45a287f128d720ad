"""Contenders take turns on each prompt, so that the machine's drift falls on all alike."""

import statistics
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engines import THREADS, Answer, Engine

from foretell.backends.native.model import new_processor


class Case(NamedTuple):
    task: str
    prompt: list[int]
    text: str = ""  # the user's message, which the prompt was rendered from


@dataclass
class Contender:
    name: str
    engine: Engine
    options: Mapping[str, Any] = field(default_factory=dict)
    base: str | None = None  # the contender that its speed is compared with
    plain: str | None = None  # the contender whose text it should equal
    answers: list[Answer] = field(default_factory=list)

    def run(self, case: Case, count: int) -> Answer:
        time.sleep(0.05)  # the last engine's threads stop spinning
        # A draft with another tokenizer needs the conversation, to put it in its own template.
        chats = "chat_template_kwargs" in self.options
        prompt = [{"role": "user", "content": case.text}] if chats else case.prompt
        return self.engine.run(prompt, count, self.options)


def decode_speed(answers: Iterable[Answer]) -> float:
    pairs = [(len(a.tokens) - 1, a.seconds - a.first_seconds) for a in answers]
    return sum(tokens for tokens, _ in pairs) / sum(seconds for _, seconds in pairs)


def compare(
    contenders: Sequence[Contender], cases: Sequence[Case], warm_up: Case, count: int
) -> dict[str, Any]:
    processor, bandwidths = new_processor(THREADS), []
    for contender in contenders:
        with suppress(RuntimeError):
            contender.run(warm_up, min(24, count // 2))
    for number, case in enumerate(cases, 1):
        print(f"prompt {number} of {len(cases)}", file=sys.stderr, flush=True)
        first = number % len(contenders)  # so that none always follows the bandwidth probe
        for contender in (*contenders[first:], *contenders[:first]):
            try:
                contender.answers.append(contender.run(case, count))
            except RuntimeError as error:
                print(f"{contender.name} fails, and drops out: {error}", file=sys.stderr)
                contenders = [each for each in contenders if each is not contender]
        bandwidths.append(processor.bandwidth(512 << 20, 6))
    return {
        "bandwidth": statistics.median(bandwidths),
        "contenders": {each.name: _figures(each, cases) for each in contenders},
    }


def _figures(contender: Contender, cases: Sequence[Case]) -> dict[str, Any]:
    answers = contender.answers
    by_task: dict[str, list[Answer]] = {}
    for case, answer in zip(cases, answers, strict=True):
        by_task.setdefault(case.task, []).append(answer)
    return {
        "base": contender.base,
        "plain": contender.plain,
        "decode": decode_speed(answers),
        "decode_by_task": {task: decode_speed(own) for task, own in by_task.items()},
        "prompt": sum(len(case.prompt) for case in cases) / sum(a.first_seconds for a in answers),
        "request_seconds": statistics.mean(answer.seconds for answer in answers),
        "seconds": [answer.seconds for answer in answers],
        "peak_bytes": contender.engine.peak_bytes(),
        "tokens": [answer.tokens for answer in answers],
    }


def table(suite: Mapping[str, Any], everyone: Mapping[str, Any]) -> str:
    """`everyone` has the contenders of all suites: a text may be compared across them."""
    lines = [
        "| Contender | Decode tok/s | Over its base | Worst task | Prompt tok/s | Request s "
        "| Slowest request | Peak GB | Same text |",
        "|---" * 9 + "|",
    ]
    for name, own in suite["contenders"].items():
        over = worst = slowest = same = ""
        if base := suite["contenders"].get(own["base"]):
            over = f"{own['decode'] / base['decode']:.2f}x"
            tasks = own["decode_by_task"].items()
            worst = f"{min(speed / base['decode_by_task'][task] for task, speed in tasks):.2f}x"
            times = zip(own["seconds"], base["seconds"], strict=True)
            slowest = f"{max(ours / theirs for ours, theirs in times) - 1:+.1%}"
        if plain := everyone.get(own["plain"]):
            pairs = list(zip(own["tokens"], plain["tokens"], strict=True))
            same = f"{sum(first == second for first, second in pairs)}/{len(pairs)}"
        lines.append(
            f"| {name} | {own['decode']:.1f} | {over} | {worst} | {own['prompt']:.0f} "
            f"| {own['request_seconds']:.2f} | {slowest} | {own['peak_bytes'] / 1e9:.1f} "
            f"| {same} |"
        )
    return "\n".join([*lines, f"\nMemory bandwidth: {suite['bandwidth'] / 1e9:.0f} GB/s"])
