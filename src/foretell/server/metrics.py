"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from foretell.core.results import Stats
from foretell.engine.scheduler import Scheduler

_COUNTED = {
    "prompt_tokens": "Prompt tokens.",
    "cached_tokens": "Prompt tokens found in the prefix cache.",
    "new_tokens": "Tokens generated.",
    "target_passes": "Passes of the target after the prompt's.",
    "drafted": "Guesses verified.",
    "accepted": "Guesses accepted.",
    "decode_seconds": "Time spent decoding.",
}


class Metrics:
    """Totals are over finished choices."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._counters = {
            field: Counter(f"foretell_{field}", text, registry=registry)
            for field, text in _COUNTED.items()
        }
        self._prefill = Histogram("foretell_prefill_seconds", "Time on prompts.", registry=registry)
        loop = scheduler.loop
        for name, text, read in (
            ("choices", "Choices running or waiting.", lambda: len(scheduler)),
            ("caches_held", "Caches of running choices.", lambda: loop.caches_held),
            ("prefix_cache_bytes", "The target's prefix cache.", lambda: loop.prefixes.nbytes),
        ):
            Gauge(f"foretell_{name}", text, registry=registry).set_function(read)

    def count(self, stats: Stats) -> None:
        self._prefill.observe(stats.prefill_seconds)
        for field, counter in self._counters.items():
            counter.inc(getattr(stats, field))
