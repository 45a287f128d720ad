"""Runs every contender on every prompt, taking turns so that drift falls on all alike."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from huggingface_hub.utils.tqdm import tqdm

from foretell.bench.cases import WARM_UP, check_cases
from foretell.bench.figures import Figures, add_up
from foretell.core.results import Result
from foretell.prompts.rows import Row, ToPrompt
from foretell.runtime.loaded import LoadedModel
from foretell.settings.drafts import Draft, DraftModel, describe
from foretell.settings.options import Options
from foretell.settings.spec import ModelSpec
from foretell.text.tokenizer import Prompt

PLAIN = "plain"
OVERALL = "overall"
_BANDWIDTH_BYTES = 512 << 20  # far more than any processor's cache


@dataclass
class Contender:
    name: str
    model: LoadedModel
    draft: Draft
    is_target: bool = True
    flag: str = "none"  # the value of --draft that asks for it
    results: list[Result] = field(default_factory=list)

    def run(self, prompt: Prompt, options: Options) -> Result:
        self.model.forget(text=False)
        return self.model.generate(prompt, {**options, "draft": self.draft})


@dataclass(frozen=True)
class Report:
    model: str
    backend: str
    rows: Sequence[Row]
    contenders: Sequence[Contender]  # plain first
    weight_bytes: int
    bandwidth: float | None  # bytes a second, on the native back end

    def figures(self, contender: Contender, rows: Sequence[int]) -> Figures:
        own, plain = contender.results, self.contenders[0].results
        return add_up([own[row] for row in rows], [plain[row] for row in rows])

    def by_task(self, contender: Contender) -> dict[str, Figures]:
        tasks: dict[str, list[int]] = {}
        for index, row in enumerate(self.rows):
            tasks.setdefault(row.task or "other", []).append(index)
        if len(tasks) == 1:
            tasks.clear()
        tasks[OVERALL] = list(range(len(self.rows)))
        return {task: self.figures(contender, rows) for task, rows in tasks.items()}


def compare(
    model: LoadedModel,
    drafts: Mapping[str, Draft],
    rows: Sequence[Row],
    to_prompt: ToPrompt,
    options: Options,
) -> Report:
    """Drafters may remember earlier prompts, as they do in use, but never the one being timed."""
    check_cases(model.requests, rows, to_prompt, options)
    contenders, bandwidths, target = _contenders(model, drafts), [], model.target.model
    for contender in contenders:
        contender.run(to_prompt(WARM_UP), {**options, "max_tokens": 32})
    seen: list[object] = [WARM_UP]
    for row in tqdm(rows, "Benchmark", leave=False, disable=None):
        if row.content in seen:
            model.forget(text=True)
        seen.append(row.content)
        for contender in contenders:
            contender.results.append(contender.run(to_prompt(row.content), options))
        if target.backend == "native":
            bandwidths.append(model.engine.pool.processor.bandwidth(_BANDWIDTH_BYTES, 6))
    bandwidth = statistics.median(bandwidths) if bandwidths else None
    return Report(model.name, target.backend, rows, contenders, target.weight_bytes, bandwidth)


def _contenders(model: LoadedModel, drafts: Mapping[str, Draft]) -> list[Contender]:
    """Each draft model that can answer alone joins the engine, with the target's settings."""
    choices = {model.registry.resolve(None): (PLAIN, "none")}
    for name, draft in drafts.items():
        parts = model.registry.resolve(draft)
        choices.setdefault(parts, (describe(parts) if name == "auto" else name, name))
    contenders = [
        Contender(name, model, parts, flag=flag) for parts, (name, flag) in choices.items()
    ]
    drafted = {
        model.registry.loaded(part): part.name
        for parts in choices
        for part in parts
        if isinstance(part, DraftModel)
    }
    spec = ModelSpec(draft=None, max_context=(context := model.requests.context))
    for loaded, name in drafted.items():
        if loaded.shares_tokens and not loaded.taps and loaded.model.context >= context:
            alone = model.engine.add(
                replace(model.target, spec=spec, model=cast(Any, loaded.model))
            )
            contenders.append(Contender(f"{name} alone", alone, None, is_target=False))
    return contenders
