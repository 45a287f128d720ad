"""Several clients at once."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from statistics import mean

from benchmarks import models, prompts
from benchmarks.page import Table
from benchmarks.worker import chat
from foretell import Result
from foretell.runtime.engine import Engine
from foretell.settings.spec import EngineConfig, ModelSpec

OPTIONS = {"temperature": 0, "ignore_eos": True, "chat_template_kwargs": {"enable_thinking": False}}


def batch(flags: Namespace) -> Iterator[Table]:
    """Clients that ask at once, with drafting and without."""
    options = OPTIONS | {"max_tokens": flags.max_tokens}
    for model in models.chosen(flags, "1.7B-Q4_K_M", "1.7B"):
        arguments = dict(model.arguments)
        # The gap is far smaller than the machine's drift, so the two take turns on every round.
        with Engine(EngineConfig(threads=arguments.pop("threads"))) as engine:
            drafts = (flags.draft or "auto", None)
            pair = [engine.load(ModelSpec(**arguments, draft=each)) for each in drafts]
            default, plain = answers = [], []
            for wave in prompts.waves(flags, flags.repeats or 2):
                requests = [[own.request(chat(t), options) for t in wave] for own in pair]
                batches = [own.submit(each) for own, each in zip(pair, requests, strict=True)]
                for results, jobs in zip(answers, batches, strict=True):
                    results += [job.result() for job in jobs]
                same = sum(a.tokens == b.tokens for a, b in zip(default, plain, strict=True))
                row = {
                    "Model": f"{model.label}, {flags.clients} clients",
                    "Default tok/s": f"{flags.clients * _speed(default):.1f}",
                    "Plain tok/s": f"{flags.clients * _speed(plain):.1f}",
                    "Over plain": f"{_speed(default) / _speed(plain):.2f}x",
                    "Same text": f"{same}/{len(plain)}",
                }
                yield Table("batch", [row], f"{flags.max_tokens} new tokens.")


def _speed(results: Sequence[Result]) -> float:
    """Of one client, over the time of its own model's rounds."""
    return 1 / mean(each.stats.decode_seconds / (len(each.tokens) - 1) for each in results)
