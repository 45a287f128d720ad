"""What /metrics reports."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from foretell.core.results import Stats
from foretell.runtime.loaded import LoadedModel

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

    def __init__(self, model: LoadedModel, places: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._counters = {
            field: Counter(f"foretell_{field}", text, registry=registry)
            for field, text in _COUNTED.items()
        }
        self._prefill = Histogram("foretell_prefill_seconds", "Time on prompts.", registry=registry)
        scheduler, caches = model.engine.scheduler, model.queue.loop.caches
        for name, text, read in (
            ("choices", "Choices running or waiting.", lambda: len(scheduler)),
            ("queue_places", "Those, and requests being read or sent.", places),
            ("caches_held", "Caches of running choices.", lambda: len(caches)),
            ("prefix_cache_bytes", "The target's prefix cache.", lambda: caches.prefixes.nbytes),
            ("cache_memory_bytes", "All keys and values.", lambda: caches.budget.used),
            ("cache_memory_limit_bytes", "Their budget.", lambda: caches.budget.limit),
            ("preemptions", "Times that a choice has been set aside.", lambda: caches.preemptions),
        ):
            Gauge(f"foretell_{name}", text, registry=registry).set_function(read)

    def count(self, finished: Iterable[Stats]) -> None:
        for stats in finished:
            self._prefill.observe(stats.prefill_seconds)
            for field, counter in self._counters.items():
                counter.inc(getattr(stats, field))
