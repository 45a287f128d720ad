"""Speed by thread count, and the share of a round that only one thread works on."""

import argparse
import time

import numpy as np
from engines import TARGET

import foretell
from foretell.backends.machine import default_threads
from foretell.backends.native.model import NativeModel
from foretell.bench.cases import WARM_UP, load_cases

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=TARGET)
parser.add_argument("--weights")
parser.add_argument("--max-tokens", type=int, default=48)
parser.add_argument("--prompts", type=int, default=3, help="of the built-in ones")
arguments = parser.parse_args()

passes, forward = [], NativeModel.forward  # the seconds of each, the target's or a draft's


def timed(*call):
    start = time.perf_counter()
    outputs = forward(*call)
    passes.append(time.perf_counter() - start)
    return outputs


def answer(llm, text, draft):
    chat = [{"role": "user", "content": text}]
    return llm.generate(chat, max_tokens=arguments.max_tokens, temperature=0, draft=draft).stats


NativeModel.forward = timed
most, rounds = default_threads(), {}
print(
    "| Threads | Prompt tok/s | Plain tok/s | Drafted tok/s | Time outside passes |\n"
    + "|---" * 5
    + "|"
)
for threads in sorted({most, *(1 << n for n in range(most.bit_length()))}):
    with foretell.load(
        arguments.model, weights=arguments.weights, threads=threads, backend="native"
    ) as llm:
        answer(llm, WARM_UP, "auto")
        texts = [row.content for row in load_cases(None, arguments.prompts)]
        plain = [answer(llm, text, None) for text in texts]
        passes.clear()
        drafted = [answer(llm, text, "auto") for text in texts]
    prompt = sum(s.prompt_tokens - s.cached_tokens for s in plain) / sum(
        s.prefill_seconds for s in plain
    )
    speeds = [
        sum(s.new_tokens - 1 for s in own) / sum(s.decode_seconds for s in own)
        for own in (plain, drafted)
    ]
    outside = 1 - sum(passes) / sum(s.prefill_seconds + s.decode_seconds for s in drafted)
    rounds[threads] = 1 / speeds[1]
    print(
        f"| {threads} | {prompt:.0f} | {speeds[0]:.1f} | {speeds[1]:.1f} | {outside:.1%} |",
        flush=True,
    )

if len(rounds) > 1:  # by Amdahl's law, under which a full memory bus counts as serial too
    shared, serial = np.polyfit([1 / threads for threads in rounds], list(rounds.values()), 1)
    print(f"\nSerial share of a drafted round on {most} threads: {serial / rounds[most]:.0%}")
