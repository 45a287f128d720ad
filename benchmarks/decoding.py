"""Suites that time whole requests."""

import statistics
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from benchmarks import models, peers, prompts
from benchmarks.engines import TARGET, Case, Foretell
from benchmarks.models import Model
from benchmarks.page import Row, Table
from benchmarks.peers import Entrant
from benchmarks.race import Contender, decode_speed, race, warm_up

LOW_BITS = ("1.7B-Q2_K", "1.7B-Q3_K_M", "1.7B-IQ3_XXS", "1.7B-IQ2_M")
REGRET_REQUESTS = 10
SHORT_CONTEXT = 256  # tokens. A peer allocates its whole cache at the start


def decode(flags: Namespace) -> Iterator[Table]:
    """Spec-Bench's prompts: the default, plain decoding and the peers."""
    cases = prompts.spec_bench(flags, flags.per_task)
    for model in models.chosen(flags, *models.HEADLINE):
        yield from _against_all(flags, model, "decode", lambda _: cases, Entrant.fastest)


def long(flags: Namespace) -> Iterator[Table]:
    """The same race after long documents."""

    def documents(tokenizer: Foretell) -> Sequence[Case]:
        return prompts.documents(flags, tokenizer)[: flags.documents]

    for model in models.chosen(flags, *models.HEADLINE):
        model = model._replace(label=f"{model.label}, after {flags.long_tokens:,} tokens")
        yield from _against_all(flags, model, "long", documents, Entrant.of_each_kind)


def low_bits(flags: Namespace) -> Iterator[Table]:
    """Plain decoding of small files beside the peers', and the memory that it takes."""
    for model in models.chosen(flags, *LOW_BITS):
        with ExitStack() as stack:
            engine = stack.enter_context(model.load(draft=None))
            warm_up(everyone := [Contender("Foretell", "plain", engine)], prompts.WARM_UP)
            peaks = [engine.peak_bytes()]  # before it imports transformers for the peers' prompts
            for peer in peers.named(flags, model):
                plain = peer._replace(settings=())
                everyone += Entrant(flags, model, plain, SHORT_CONTEXT, engine).fastest(stack)
            peaks += [each.engine.peak_bytes() for each in everyone[1:]]
            cases = list(map(engine.rendered, prompts.built_in("explain", "code", "write")))
            list(race(everyone, cases, flags.max_tokens))
        rows = [
            {
                "Model": model.label,
                "Engine": each.name,
                "Decode tok/s": f"{each.speed:.1f}",
                "Prompt tok/s": f"{each.prompt_speed:.0f}",
                "Memory over the file": f"{peak / model.file.stat().st_size:.2f}x",
            }
            for each, peak in zip(everyone, peaks, strict=True)
        ]
        yield Table("low bits", rows, f"Up to {flags.max_tokens} new tokens.")


def regret(flags: Namespace) -> Iterator[Table]:
    """What a useless draft costs in the first ten requests after loading."""
    ordinary = prompts.spec_bench(flags, 2)[:REGRET_REQUESTS]
    for model in models.chosen(flags, "135M"):
        draft = flags.draft or TARGET
        label = f"{model.label}, drafted by {draft.rpartition('/')[2]}"
        yield from _regret(flags, model._replace(label=label), draft, ordinary, flags.repeats or 3)
    for model in models.chosen(flags, "3B-Q4_K_M"):
        model = model._replace(label=f"{model.label}, writing random digits")
        digits = prompts.random_digits(REGRET_REQUESTS)
        yield from _regret(flags, model, flags.draft or "auto", digits, flags.repeats or 1)


def baseline(flags: Namespace) -> Iterator[Table]:
    """Plain and default decoding against those of the version that --baseline has."""
    if not flags.baseline:
        raise SystemExit("this suite needs --baseline")
    cases = prompts.spec_bench(flags, flags.per_task)
    for model in models.chosen(flags, "1.7B-Q4_K_M"):
        with ExitStack() as stack:
            new = _pair(stack, model, flags.draft)
            old = _pair(stack, model, flags.draft, "the baseline", python=flags.baseline)
            warm_up([*new, *old], prompts.WARM_UP)
            for _ in race([*new, *old], cases, flags.max_tokens):
                rows = [
                    {
                        "Model": model.label,
                        "Setting": own.setting,
                        "Decode tok/s": f"{own.speed:.1f}",
                        "The baseline's": f"{other.speed:.1f}",
                        "Over the baseline": f"{own.speed / other.speed:.3f}x",
                        "Prompts": f"{own.prompt_speed / other.prompt_speed:.3f}x",
                        "Same tokens": own.same_text(other),
                    }
                    for own, other in zip(new, old, strict=True)
                ]
                yield Table("baseline", rows, is_published=False)


def _pair(
    stack: ExitStack, model: Model, draft: str | None, name: str = "Foretell", **arguments: object
) -> list[Contender]:
    """The default, and plain decoding."""
    default = stack.enter_context(model.load(draft=draft or "auto", **arguments))
    print(f"{name} drafts for {model.label} with {default.drafters}")
    plain = stack.enter_context(model.load(draft=None, **arguments))
    return [Contender(name, "default", default), Contender(name, "plain", plain)]


def _against_all(
    flags: Namespace,
    model: Model,
    name: str,
    cases_for: Callable[[Foretell], Sequence[Case]],
    enter: Callable[[Entrant, ExitStack], list[Contender]],
) -> Iterator[Table]:
    with ExitStack() as stack:
        # The peers come first, since their trials need the most memory.
        with model.load(draft=None) as tokenizer:
            cases, others = list(map(tokenizer.rendered, cases_for(tokenizer))), []
            context = max(2048, 2 * flags.max_tokens + max(len(case.tokens) for case in cases))
            for peer in peers.named(flags, model):
                others += enter(Entrant(flags, model, peer, context, tokenizer), stack)
        default, plain = own = _pair(stack, model, flags.draft)
        if flags.lookup:
            lookup = stack.enter_context(model.load(draft="lookup"))
            own.append(Contender("Foretell", "lookup alone", lookup))
        warm_up(own, prompts.WARM_UP)
        everyone, note = [*own, *others], f"Up to {flags.max_tokens} new tokens."
        for done in race(everyone, cases, flags.max_tokens):
            yield Table(name, [_figures(model, each, everyone) for each in everyone], note)
            yield Table(f"{name} by task", [_by_task(model, default, plain, cases, done)], note)


def _figures(model: Model, own: Contender, everyone: Sequence[Contender]) -> Row:
    default, *_ = everyone
    alike = (each for each in everyone if (each.name, each.flash) == (own.name, own.flash))
    plain = next(each for each in alike if each.setting == "plain")
    return {
        "Model": model.label,
        "Engine": own.name,
        "Setting": own.setting,
        "Flash attention": own.flash,
        "Decode tok/s": f"{own.speed:.1f}",
        "The default over it": "" if own is default else f"{default.speed / own.speed:.2f}x",
        "Prompt tok/s": f"{own.prompt_speed:.0f}",
        "Request s": f"{own.seconds / len(own.answers):.1f}",
        "Peak GB": f"{own.engine.peak_bytes() / 1e9:.1f}",
        "Same text": "" if own is plain else own.same_text(plain),
    }


def _by_task(
    model: Model, default: Contender, plain: Contender, cases: Sequence[Case], done: Sequence[Case]
) -> Row:
    def speed(contender: Contender, task: str) -> float:
        pairs = zip(done, contender.answers, strict=True)
        return decode_speed([answer for case, answer in pairs if case.task == task])

    row = {"Model": model.label} | {case.task: "" for case in cases}
    row |= {task: f"{speed(default, task) / speed(plain, task):.2f}x" for task, *_ in done}
    return row | {"Tokens a pass": _tokens_per_pass(default)}


def _tokens_per_pass(contender: Contender) -> str:
    return f"{statistics.mean(answer.tokens_per_pass for answer in contender.answers):.2f}"


def _regret(
    flags: Namespace, model: Model, draft: str, cases: Sequence[Case], loads: int
) -> Iterator[Table]:
    """Nothing is warmed up. Each figure is the median over the loads."""
    firsts, totals = [], []
    for load in range(loads):
        with ExitStack() as stack:
            drafted, plain = pair = _pair(stack, model, draft)
            list(race(pair, cases, flags.max_tokens, first=load))
        firsts.append(drafted.answers[0].seconds / plain.answers[0].seconds - 1)
        totals.append(drafted.seconds / plain.seconds - 1)
        row = {
            "Case": model.label,
            "Loads": str(load + 1),
            "All requests": f"{statistics.median(totals):+.1%}",
            "The first": f"{statistics.median(firsts):+.1%}",
            "Tokens a pass": _tokens_per_pass(drafted),
            "Same text": drafted.same_text(plain),
        }
        yield Table("regret", [row], f"Up to {flags.max_tokens} new tokens.")
