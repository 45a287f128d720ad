"""The whole job, from the first answer to the finished folder."""

import os
import random
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from foretell.backends.layers import LayerChoice
from foretell.bench.cases import check_cases
from foretell.checkpoints.draft_record import DraftRecord
from foretell.checkpoints.gguf.checkpoint import GgufCheckpoint
from foretell.core.errors import ForetellError
from foretell.distill.as_text import as_text
from foretell.distill.examples import read_examples, write_examples
from foretell.distill.training import split, train
from foretell.distill.workspace import Workspace, finished
from foretell.prompts.rows import Row, ToPrompt
from foretell.runtime.engine import Engine
from foretell.runtime.sources import Source, find_adapter, locate, log
from foretell.settings.drafts import DraftModel
from foretell.settings.options import Options
from foretell.settings.spec import EngineConfig, ModelSpec
from foretell.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from foretell.distill.trainer import Trainer

_ANSWERING_SHARE = 0.6  # of the time
_PARALLEL_ANSWERING_SHARE = 0.4  # an answer then takes over twice as long to train on
_SAVING_SECONDS = 5
_PREFIX_BYTES = 1 << 28


@dataclass(frozen=True)
class Plan:
    fingerprints: Sequence[str]  # its own, and the one that an earlier release gave it
    target: ModelSpec
    config: EngineConfig
    to_prompt_for: Callable[[Tokenizer], ToPrompt]
    draft: DraftModel  # its device trains it, and its gamma evaluates it
    options: Options
    seconds: float
    parallel: bool = False  # it learns to draft a block of gamma tokens in one pass

    @property
    def seed(self) -> int:
        return (self.options["seed"] or 0) % 2**64

    @property
    def gamma(self) -> int:
        return self.draft.gamma or (6 if self.parallel else 4)


def distill(plan: Plan, rows: Sequence[Row], output: Path) -> DraftRecord:
    if record := finished(output, plan.fingerprints):
        log.info("%s is finished already", output)
        return record
    rows = random.Random(plan.seed).sample(rows, len(rows))
    draft, gamma = locate(plan.draft, plan.target.model), plan.gamma
    is_self = draft.model == "self"
    target = Source.find(plan.target.model, revision=plan.target.revision)
    base = target if is_self else Source.find(draft.model)
    if isinstance(base.origin, GgufCheckpoint):
        raise ForetellError(f"{base.name} is a GGUF file, and a draft is trained from safetensors")
    if plan.parallel and not target.has_same_tokens(base):
        raise ForetellError(f"--parallel needs the target's tokenizer, which {base.name} lacks")
    mask = _mask_token(base) if plan.parallel else None

    with closing(Workspace(output, plan.fingerprints)) as workspace:
        if not workspace.progress.answered:
            _answer(workspace, plan, draft, rows)
        examples = read_examples(workspace, [row.line for row in rows])
        if not target.has_same_tokens(base):
            to_prompt = plan.to_prompt_for(target.tokenizer)
            prompts = {row.line: to_prompt(row.content) for row in rows}
            examples = as_text(examples, prompts, plan.options, target, base)
        held_out, training_set = split(list(examples.values()))
        workspace.progress.answered = True
        workspace.save_progress()

        log.info("Training on %d answers, with %d set aside", len(training_set), len(held_out))
        trainer, deadline = _trainer(plan, draft, base, mask), plan.seconds - _SAVING_SECONDS
        before, after = train(
            workspace, trainer, held_out, training_set, plan.seed, gamma, deadline
        )
        record = DraftRecord(
            base="self" if is_self else _lasting(base.name),
            target=_lasting(plan.target.model),
            exit_layer=draft.exit_layer,
            skip_layers=list(draft.skip_layers),
            weights=draft.weights,
            job=plan.fingerprints[0],
            held_out={"gamma": gamma, "before": before._asdict(), "after": after._asdict()},
            pard_token=mask,
        )
        workspace.finish(lambda folder: trainer.save_adapter(folder, _lasting(base.name)), record)
    log.info("Trained for %d steps. Use it with --draft %s", trainer.steps, output)
    return record


def _answer(workspace: Workspace, plan: Plan, draft: DraftModel, rows: Sequence[Row]) -> None:
    """A draft or a prompt that would fail later is refused before the first answer."""
    with Engine(replace(plan.config, prefix_bytes=_PREFIX_BYTES)) as engine:
        model = engine.load(replace(plan.target, draft="lookup"))
        to_prompt = plan.to_prompt_for(model.tokenizer)
        base = model.registry.loaded(replace(draft, weights=None)).model
        if plan.parallel and (base.is_recurrent or not base.takes_trees):
            raise ForetellError(f"--parallel trains only attention layers, unlike {draft.name}'s")
        check_cases(model.requests, rows, to_prompt, plan.options)
        prompts = {row.line: to_prompt(row.content) for row in rows}
        share = _PARALLEL_ANSWERING_SHARE if plan.parallel else _ANSWERING_SHARE
        write_examples(workspace, model, prompts, plan.options, plan.seconds * share)


def _mask_token(base: Source) -> int:
    """Its own, if it has one. Or else the last id, which is padding, reserved or rare."""
    last: int = base.origin.config.get_text_config().vocab_size - 1
    return pard[0] if (pard := base.pard) else last


def _trainer(plan: Plan, draft: DraftModel, base: Source, mask: int | None) -> "Trainer":
    from foretell.backends.torch.loading import set_threads
    from foretell.distill.parallel import ParallelTrainer
    from foretell.distill.trainer import Trainer

    if plan.config.threads:
        set_threads(plan.config.threads)
    layers = LayerChoice(draft.exit_layer, tuple(draft.skip_layers))
    usual = (base.origin, layers, find_adapter(draft.adapter), draft.device, plan.seed)
    return Trainer(*usual) if mask is None else ParallelTrainer(*usual, mask, plan.gamma)


def _lasting(name: str) -> str:
    """A name that means the same from any directory."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) else name
