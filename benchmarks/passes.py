"""What a pass of the target costs by rows, against the memory bandwidth of the same minute."""

import argparse
import statistics
import time

from engines import TARGET

from foretell.core.protocols import Step
from foretell.core.tree import Tree
from foretell.runtime.models import load_models

ROWS = (1, 4, 8, 16)
CHUNK = 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=TARGET)
parser.add_argument("--weights")
parser.add_argument("--cache")
parser.add_argument("--rows", type=int, nargs="+", default=ROWS, help="the first must be 1")
parser.add_argument("--repeats", type=int, default=15)
parser.add_argument("--contexts", type=int, nargs="+", default=[128], help="they take turns")
arguments = parser.parse_args()

models = load_models(
    arguments.model, weights=arguments.weights, cache=arguments.cache, backend="native"
)
target = models.target
caches = {length: target.new_cache() for length in arguments.contexts}
for length, cache in caches.items():
    while chunk := range(cache.length, min(length, cache.length + CHUNK)):
        target.forward([Step(cache, Tree.chain(chunk), 0)])
        cache.keep(range(len(chunk)))

timings, bandwidths = {(length, rows): [] for length in caches for rows in arguments.rows}, []
for _ in range(arguments.repeats):
    bandwidths.append(models.processor.bandwidth(512 << 20, 6))
    for (length, rows), own in timings.items():
        binary = Tree(tuple(range(rows)), tuple((node - 1) // 2 for node in range(rows)))
        start = time.perf_counter()
        target.forward([Step(caches[length], binary, rows)])
        own.append(time.perf_counter() - start)
        caches[length].truncate(length)

bandwidth, peak = statistics.median(bandwidths), max(models.processor.peak() for _ in range(5))
weights = 8 * target.weight_bytes / target.weights.bits  # that one row is multiplied by
print(f"Measured: {bandwidth / 1e9:.1f} GB/s, and {peak / 1e9:.0f} G products a second in bf16")
for length, cache in caches.items():
    seconds = {rows: statistics.median(timings[length, rows]) for rows in arguments.rows}
    print(f"after {length} tokens, with a cache of {cache.nbytes / 1e9:.2f} GB")
    for rows, own in seconds.items():
        share = f"{rows * weights / own / peak:.0%} of that peak"
        print(f"{rows:3} rows: {own * 1000:6.1f} ms, {own / seconds[1]:.2f}x, {share}")
    read = target.weight_bytes + cache.nbytes
    print(
        f"One row reads {read / 1e9:.2f} GB at {read / seconds[1] / bandwidth:.0%} of the bandwidth"
    )
