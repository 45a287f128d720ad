"""A model in an engine, with its drafts: what the API, the commands and the server drive."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from foretell.chat.chat import Chat
from foretell.core.background import Background
from foretell.core.errors import ForetellError
from foretell.core.prefixes import PrefixCache
from foretell.core.results import Progress, Result
from foretell.drafters.drafter import Drafter
from foretell.drafters.model import ModelDrafter
from foretell.engine.job import Job, Listener, Notify
from foretell.engine.request import Request
from foretell.engine.round import Loop
from foretell.engine.scheduler import ModelQueue
from foretell.runtime.building import Target
from foretell.runtime.registry import DrafterRegistry, Parts
from foretell.runtime.requests import RequestBuilder
from foretell.runtime.sources import log
from foretell.settings.drafts import DraftModel, Lookup, describe
from foretell.settings.options import Options
from foretell.text.tokenizer import Prompt

if TYPE_CHECKING:
    from foretell.runtime.engine import Engine

_HEAD_START_SECONDS = 1.0  # in which a short first prompt has the cores to itself


class LoadedModel:
    def __init__(self, engine: "Engine", target: Target) -> None:
        """Use `Engine.load` to make one."""
        spec, source, model = target.spec, target.source, target.model
        if (context := spec.max_context or model.context) > model.context:
            raise ForetellError(
                f"max_context is {context}, but {source.name} takes {model.context} tokens"
            )
        self.engine, self.target = engine, target
        self.name, self.tokenizer = source.name, source.tokenizer
        shared, defaults = engine.config.across_requests, source.defaults()
        chat = Chat(self.tokenizer, model.vocab_size, defaults.ends)
        disk = engine.disk_for(model, self.name)
        finds_turns = shared and (bool(disk) or not model.is_dense)
        self.requests = RequestBuilder(
            self.tokenizer, model.vocab_size, context, defaults, chat, shared, finds_turns
        )
        self.on_prefill: Callable[[Progress], None] | None = None  # for each later request
        prefix_bytes = engine.config.prefix_bytes if shared else 0
        self.registry = DrafterRegistry(
            target, prefix_bytes, engine.budget, engine.disk_for, shared=shared
        )
        self._prefixes = PrefixCache(model.new_cache, prefix_bytes)
        loop = Loop(model, self._prefixes, engine.budget)
        loop.caches.disk = disk
        self.queue = ModelQueue(loop, self.tokenizer, model.vocab_size)
        engine.scheduler.add(self.queue)
        self._late: Background | None = None
        try:
            self._drafters = self._load_drafts()
        except BaseException:
            self.close()
            raise

    @property
    def draft(self) -> Parts:
        """It waits for one that is still loading."""
        if self._late:
            self._late.wait()
        return self.registry.resolve(self.target.spec.draft)

    def request(self, prompt: Prompt, options: Options, *, inline: bool = False) -> Request:
        """Checked, and with its drafts loaded, so it may take a while. Submitting it does not."""
        request = self._fitting(self.requests.build(prompt, options, inline=inline))
        drafters = self._drafters
        if "draft" in options:
            drafters = self.registry.drafters(self.registry.resolve(options["draft"]))
        elif request.rejection and self._late:  # its text depends on the draft
            self._late.wait()
        if request.rejection and sum(isinstance(each, ModelDrafter) for each in drafters) > 1:
            raise ForetellError('verify="rejection" takes at most one draft model')
        return replace(request, drafters=drafters, on_prefill=self.on_prefill)

    def submit(
        self, requests: Iterable[Request], lead: int | None = None, notify: Notify | None = None
    ) -> list[Job]:
        """Each may run `lead` rounds ahead of its reader."""
        return self.engine.scheduler.submit(self.queue, requests, lead, notify)

    def listen(self, requests: Sequence[Request], lead: int) -> Listener:
        """`submit`, on an event loop."""
        return Listener(partial(self.submit, requests, lead))

    def generate(self, prompt: Prompt, options: Options) -> Result:
        return self.submit([self.request(prompt, options)])[0].result()

    def score(self, prompt: Prompt, continuation: str | Sequence[int]) -> list[float]:
        (job,) = self.submit([self._fitting(self.requests.scoring(prompt, continuation))])
        return [score.logprob for piece in job.pieces() for score in piece.prompt_scores]

    def forget(self, *, text: bool) -> None:
        """Drop every cached prefix and, with `text`, all that drafters learned of earlier text."""
        with self.engine.scheduler.between_rounds():
            for prefixes in (self._prefixes, *self.registry.prefixes):
                prefixes.clear()
            if text:
                self.registry.forget_text()

    def close(self) -> None:
        """Stops its requests and leaves the engine. Its weights go with the last reference."""
        if self._late:
            self._late.abandon()
        self.engine.scheduler.remove(self.queue)
        for disk in filter(None, (self.queue.loop.caches.disk, *self.registry.disks)):
            disk.drop_oldest()  # which waits until it is written
            self.engine.budget.remove(disk)
        for prefixes in (self._prefixes, *self.registry.prefixes):
            self.engine.budget.remove(prefixes)

    def _load_drafts(self) -> Sequence[Drafter]:
        """A late draft is added to the list when it is ready, and then joins running requests."""
        registry, is_automatic = self.registry, self.target.spec.draft == ("auto",)
        late = is_automatic and self.engine.config.late_drafts and registry.cached_candidate()
        parts = (Lookup(),) if late else self.draft
        drafters = list(registry.drafters(parts))
        if is_automatic:
            log.info("Drafting with %s", describe((DraftModel(late), *parts) if late else parts))

        def join() -> None:
            chosen = registry.drafters(registry.resolve("auto"))
            drafters.extend([each for each in chosen if isinstance(each, ModelDrafter)])

        if late:
            self._late = Background(join, _HEAD_START_SECONDS)
        return drafters

    def _fitting(self, request: Request) -> Request:
        """Refuses a request that cannot fit. `max_tokens` counts only if nothing ends sooner."""
        may_end = request.ends or request.stop or request.grammar
        length = len(request.prompt) + (0 if may_end else request.max_tokens - 1)
        if self.target.model.new_cache().growth(length) > self.engine.budget.limit:
            raise self.engine.budget.refusal(self.target.model, length)
        return request
