"""Passes by the number of threads, on random weights in Q4_K. It downloads nothing."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks import shapes
from benchmarks.page import Row, Table

MODEL = "SmolLM2-1.7B"
ROWS = (1, 8, 16)
PROMPT = 256  # tokens


def scaling(flags: Namespace) -> Iterator[Table]:
    """A pass and a prompt by thread count, on random weights."""
    counts = sorted({flags.threads, *(1 << n for n in range(flags.threads.bit_length()))})
    yield Table("scaling", list(_rows(counts, flags.repeats or 5)), f"{MODEL}'s shapes. Medians.")


def _rows(counts: list[int], repeats: int) -> Iterator[Row]:
    models = {threads: shapes.native_model(MODEL, threads) for threads in counts}
    caches = {threads: shapes.prompted(model) for threads, model in models.items()}
    timings, logits = defaultdict(list), {}
    for _ in range(repeats):
        for threads, model in models.items():
            run = partial(shapes.run_tree, model, caches[threads])
            logits[threads] = run(ROWS[-1]).values.tobytes()  # this also wakes its threads
            for rows in ROWS:
                timings[threads, rows].append(shapes.seconds_of(partial(run, rows)))
            prompt = partial(shapes.prompted, model, PROMPT)
            timings[threads, "prompt"].append(shapes.seconds_of(prompt))
            timings[threads, "bandwidth"].append(model.weights.processor.bandwidth(1 << 30, 2))
    for threads, model in models.items():
        one, bandwidth = (median(timings[threads, each]) for each in (1, "bandwidth"))
        share = model.weight_bytes / one / bandwidth
        yield {
            "Threads": str(threads),
            **{f"A pass of {n}, ms": f"{1000 * median(timings[threads, n]):.1f}" for n in ROWS},
            "Prompt tok/s": f"{PROMPT / median(timings[threads, 'prompt']):.0f}",
            "One row, of the bandwidth": f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s",
            "One thread's bits": "yes" if logits[threads] == logits[1] else "NO",
        }
