"""The public functions: `load`, and the object that it returns."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, Self, Unpack

from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.core.results import Piece, Result
from foretell.engine.listener import Listener
from foretell.engine.scheduler import Job
from foretell.runtime.models import load_models
from foretell.runtime.runtime import EngineConfig, Runtime
from foretell.settings.drafts import Draft, Location, describe
from foretell.settings.options import Options
from foretell.text.tokenizer import Prompt

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_STREAM_LEAD = 4  # rounds that a stream may run ahead of its reader


class LLM:
    """A loaded model. Any number of threads may call it; their requests run as one batch."""

    def __init__(self, runtime: Runtime) -> None:
        """Use `load` to make one."""
        self._open: Runtime | None = runtime

    @property
    def backend(self) -> str:
        """The one chosen: "native" or "torch"."""
        return self._runtime.models.target.backend

    @property
    def draft(self) -> str:
        """The drafters in use, joined by "+", or "none"."""
        return describe(self._runtime.draft)

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._runtime.requests.tokenizer.inner

    @property
    def max_context(self) -> int:
        return self._runtime.requests.context

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Continue text as it is, answer chat messages, or continue token ids."""
        return self.generate_many([prompt], **options)[0]

    def generate_many(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Result]:
        """Run the prompts as a batch. Each result is what `generate` would give."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise checks.refusal("prompts", "a list of prompts", prompts)
        return self._runtime.generate(prompts, options)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Piece, None, None]:
        """Yield a piece for each round. Bad input is refused here, before the first is read."""
        return _stream(self._runtime, self._runtime.job(prompt, options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """`generate`, without blocking the event loop. Cancelling it ends the request."""
        async with aclosing(self.astream(prompt, **options)) as pieces:
            (result,) = [piece.result async for piece in pieces if piece.result]
        return result

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Piece, None]:
        """`stream`, for `async for`. Bad input is refused at the first read. Cancelling or closing
        it ends the request."""
        # The prompt is read later, by when the caller may have added to its list of messages.
        return _astream(
            self._runtime, list(prompt) if isinstance(prompt, list) else prompt, options
        )

    def score(self, prompt: Prompt, continuation: str | Sequence[int]) -> list[float]:
        """The log-probability of each of the continuation's tokens, after the prompt."""
        return self._runtime.score(prompt, continuation)

    def close(self) -> None:
        """Stop what is running and free the weights."""
        runtime, self._open = self._open, None
        if runtime:
            runtime.scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _runtime(self) -> Runtime:
        if self._open is None:
            raise ForetellError("this model has been closed")
        return self._open


def _stream(runtime: Runtime, job: Job) -> Generator[Piece, None, None]:
    job.lead = _STREAM_LEAD
    try:
        runtime.scheduler.submit([job])
        yield from runtime.pieces(job)
    finally:
        runtime.scheduler.cancel([job])


async def _astream(
    runtime: Runtime, prompt: Prompt, options: Options
) -> AsyncGenerator[Piece, None]:
    # Making a job renders and compiles, waits for the pass that is running, and may load a draft.
    job = await asyncio.to_thread(runtime.job, prompt, options)
    listener = Listener(runtime.scheduler, [job], _STREAM_LEAD)
    try:
        async for news in listener.pieces():
            if news:
                yield news[1]
    finally:
        listener.cancel()


def load(
    model: Any = DEFAULT_MODEL,
    *,
    draft: Draft = "auto",
    adapter: Location | None = None,
    weights: str | None = None,
    backend: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    max_context: int | None = None,
    compile: bool | None = None,
    tokenizer: Any = None,
    cache_memory: int | str | None = None,
    cache: str | None = None,
) -> LLM:
    """Load a hub id, a folder, a GGUF file, or a transformers model with its `tokenizer`."""
    config = EngineConfig(cache_memory=cache_memory)
    models = load_models(
        model,
        adapter=adapter,
        weights=weights,
        backend=backend,
        device=device,
        threads=threads,
        revision=revision,
        max_context=max_context,
        compile=compile,
        tokenizer=tokenizer,
        cache=cache,
    )
    return LLM(Runtime(models, draft, max_context, config))
