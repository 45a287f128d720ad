"""What /metrics reports."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from foretell.core.results import Stats
from foretell.engine.caches import Caches
from foretell.runtime.engine import Engine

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

    def __init__(self, engine: Engine, places: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._counters = {
            field: Counter(f"foretell_{field}", text, registry=registry)
            for field, text in _COUNTED.items()
        }
        self._prefill = Histogram("foretell_prefill_seconds", "Time on prompts.", registry=registry)
        scheduler, budget = engine.scheduler, engine.budget

        def total(read: Callable[[Caches], int]) -> Callable[[], int]:
            return lambda: sum(read(queue.loop.caches) for queue in list(scheduler.queues))

        for name, text, read in (
            ("choices", "Choices running or waiting.", lambda: len(scheduler)),
            ("queue_places", "Those, and requests being read or sent.", places),
            ("caches_held", "Caches of running choices.", total(len)),
            ("prefix_cache_bytes", "Targets' prefixes.", total(lambda own: own.prefixes.nbytes)),
            ("cache_memory_bytes", "All keys and values.", lambda: budget.used),
            (
                "cache_memory_limit_bytes",
                "Their budget.",
                lambda: min(budget.limit, budget.ceiling),
            ),
            ("preemptions", "Times that one was set aside.", total(lambda own: own.preemptions)),
        ):
            Gauge(f"foretell_{name}", text, registry=registry).set_function(read)

    def count(self, finished: Iterable[Stats]) -> None:
        for stats in finished:
            self._prefill.observe(stats.prefill_seconds)
            for field, counter in self._counters.items():
                counter.inc(getattr(stats, field))
