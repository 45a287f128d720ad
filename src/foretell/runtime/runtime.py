"""A loaded target with its drafters and its scheduler: what the API, commands and server drive."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from foretell.chat.chat import Chat
from foretell.core import checks
from foretell.core.budget import DEFAULT_SHARE, Budget
from foretell.core.errors import ForetellError
from foretell.core.prefixes import PrefixCache
from foretell.core.protocols import Model
from foretell.core.results import Piece, Result
from foretell.engine.generation import Generation, Score
from foretell.engine.request import Request
from foretell.engine.round import Loop
from foretell.engine.scheduler import Job, Scheduler
from foretell.runtime.models import Models, log
from foretell.runtime.registry import DrafterRegistry
from foretell.runtime.requests import RequestBuilder
from foretell.settings.drafts import Draft, DraftModel, describe
from foretell.settings.options import Options
from foretell.text.tokenizer import Prompt


@dataclass(frozen=True)
class EngineConfig:
    """The size of a batch, and what is cached between requests."""

    max_batch: int = 16
    cache_bytes: int | None = None  # of finished sequences, for each model; None keeps the latest
    across_requests: bool = True  # cached prefixes and earlier outputs
    cache_memory: int | str | None = (
        None  # for all keys and values; by default most of what is free
    )

    def __post_init__(self) -> None:
        if self.cache_memory is not None:
            checks.size("cache_memory", self.cache_memory)


class Runtime:
    def __init__(
        self, models: Models, draft: Draft, max_context: int | None, config: EngineConfig
    ) -> None:
        source, target = models.source, models.target
        if max_context and max_context > target.context:
            raise ForetellError(
                f"max_context is {max_context}, but {source.name} takes {target.context} tokens"
            )
        self.models = models
        defaults = source.defaults()
        self.requests = RequestBuilder(
            source.tokenizer,
            target.vocab_size,
            max_context or target.context,
            defaults,
            Chat(source.tokenizer, target.vocab_size, defaults.ends),
            config.across_requests,
        )
        cache_bytes = config.cache_bytes if config.across_requests else 0
        self.budget = Budget()
        self.registry = DrafterRegistry(
            models, cache_bytes, self.budget, shared=config.across_requests
        )
        self.draft = self.registry.resolve(draft)
        self.registry.drafters(self.draft)
        if draft == "auto":
            log.info("Drafting with %s", describe(self.draft))
        memory = config.cache_memory or 1 + DEFAULT_SHARE * target.free_memory()
        self.budget.limit = checks.size("cache_memory", memory)
        self.scheduler = Scheduler(
            Loop(target, PrefixCache(target.new_cache, cache_bytes), self.budget),
            config.max_batch,
            models.hand_over,
        )

    def job(self, prompt: Prompt, options: Options) -> Job:
        """Checked and ready to submit."""
        return self.job_for(self.requests.build(prompt, options), options)

    def job_for(self, request: Request, options: Options) -> Job:
        parts = self.registry.resolve(options["draft"]) if "draft" in options else self.draft
        if request.rejection and sum(isinstance(part, DraftModel) for part in parts) > 1:
            raise ForetellError('verify="rejection" takes at most one draft model')
        self._check_memory(request)
        members = self.registry.drafters(parts)
        return Job(Generation(request, members, self.requests.tokenizer, self.requests.vocab_size))

    def pieces(self, job: Job) -> Iterator[Piece]:
        """Wait for each piece of a submitted job."""
        while True:
            yield (piece := self.scheduler.receive(job))
            if piece.result:
                return

    def result(self, job: Job) -> Result:
        return next(piece.result for piece in self.pieces(job) if piece.result)

    def generate(self, prompts: Iterable[Prompt], options: Options) -> list[Result]:
        """With several prompts, an error says which."""
        prompts, jobs, results = list(prompts), [], []
        try:
            for index, prompt in enumerate(prompts):
                with _naming(index, len(prompts)):
                    jobs.append(self.job(prompt, options))
            self.scheduler.submit(jobs)
            for index, job in enumerate(jobs):
                with _naming(index, len(prompts)):
                    results.append(self.result(job))
            return results
        finally:
            self.scheduler.cancel(jobs)

    def score(self, prompt: Prompt, continuation: str | Sequence[int]) -> list[float]:
        requests = self.requests
        begun = requests.build(prompt, {})
        if isinstance(continuation, str):
            tokens = requests.encode("continuation", continuation, special=False)
            if begun.continues_prompt:  # then the tokenizer must put no space before it
                vocabulary = requests.chat.vocabulary
                tokens = vocabulary.encode_spelling(continuation, vocabulary.controls)
        elif isinstance(continuation, Iterable):
            tokens = list(continuation)
        else:
            raise checks.refusal("the continuation", "text or token ids", continuation)
        whole = requests.checked([*begun.prompt, *tokens])
        request = Request(prompt=whole, max_tokens=1, score_prompt=True, scope=begun.scope)
        job = self.job_for(request, {"draft": None})
        # The prompt's own scores are not wanted, so its cached prefix can be used.
        scores = job.generation.prompt_scores
        scores += [Score(0.0, {})] * (len(begun.prompt) - 1)
        try:
            self.scheduler.submit([job])
            self.result(job)
        finally:
            self.scheduler.cancel([job])
        return [score.logprob for score in scores[len(begun.prompt) - 1 :]]

    def running(self, model: Model) -> "Runtime":
        """A runtime like this one in which a draft model writes the text itself."""
        other = copy.copy(self)
        chat = Chat(self.requests.tokenizer, model.vocab_size, self.requests.defaults.ends)
        other.requests = replace(self.requests, vocab_size=model.vocab_size, chat=chat)
        other.scheduler = Scheduler(
            Loop(model, PrefixCache(model.new_cache, 0), Budget()), 1, self.models.hand_over
        )
        return other

    def forget(self, *, text: bool) -> None:
        """Drop every cached prefix and, with `text`, all that drafters learned of earlier text."""
        with self.scheduler.idle():
            self.scheduler.loop.caches.prefixes.clear()
            self.registry.forget(text=text)

    def _check_memory(self, request: Request) -> None:
        """Refuses a request that cannot fit. `max_tokens` counts only if nothing ends sooner."""
        may_end = request.ends or request.stop or request.grammar
        length = len(request.prompt) + (0 if may_end else request.max_tokens - 1)
        if self.models.target.new_cache().growth(length) > self.budget.limit:
            raise self.budget.refusal(self.models.target, length)


@contextmanager
def _naming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except ForetellError as error:
        if count == 1:
            raise
        raise type(error)(f"prompts[{index}]: {error}") from error
