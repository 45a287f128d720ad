"""The public functions: `load`, and the object that it returns."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import Any, Literal, Self, Unpack, overload

from huggingface_hub.utils.tqdm import tqdm

from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.core.results import Piece, Result
from foretell.engine.job import cancel
from foretell.engine.request import Request
from foretell.runtime.engine import Engine
from foretell.runtime.loaded import LoadedModel
from foretell.settings.drafts import Draft, Location, describe
from foretell.settings.options import Options, checked
from foretell.settings.spec import DEFAULT_MODEL, EngineConfig, ModelSpec
from foretell.text.tokenizer import Prompt

_QUIET_SECONDS = 2  # a batch that takes longer shows its progress
_STREAM_LEAD = 4  # rounds that a stream may run ahead of its reader


class LLM:
    """A loaded model. Any number of threads may call it; their requests run as one batch."""

    def __init__(self, model: LoadedModel) -> None:
        """Use `load` to make one."""
        self._open: LoadedModel | None = model

    @property
    def backend(self) -> str:
        """The one chosen: "native" or "torch"."""
        return self._model.target.model.backend

    @property
    def draft(self) -> str:
        """The drafters in use, joined by "+", or "none"."""
        return describe(self._model.draft)

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._model.tokenizer.as_transformers()

    @property
    def max_context(self) -> int:
        return self._model.requests.context

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """Continue text as it is, answer chat messages, or continue token ids."""
        return self._model.generate(prompt, options)

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        errors: Literal["raise"] = ...,
        **options: Unpack[Options],
    ) -> list[Result]: ...

    @overload
    def generate_many(
        self, prompts: Iterable[Prompt], *, errors: Literal["return"], **options: Unpack[Options]
    ) -> list[Result | ForetellError]: ...

    def generate_many(
        self, prompts: Iterable[Prompt], *, errors: str = "raise", **options: Unpack[Options]
    ) -> list[Any]:
        """Run the prompts as a batch. Each result is what `generate` would give.

        With `errors="return"`, a prompt that fails has its error in place of a result.
        """
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise checks.refusal("prompts", "a list of prompts", prompts)
        checks.one_of("errors", errors, ("raise", "return"))
        checked(options)  # a bad setting is no one prompt's error
        return _generate_many(self._model, list(prompts), options, raises=errors == "raise")

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Piece, None, None]:
        """Yield a piece for each round. Bad input is refused here, before the first is read."""
        return _stream(self._model, self._model.request(prompt, options))

    async def agenerate(self, prompt: Prompt, **options: Unpack[Options]) -> Result:
        """`generate`, without blocking the event loop. Cancelling it ends the request."""
        async with aclosing(self.astream(prompt, **options)) as pieces:
            (result,) = [piece.result async for piece in pieces if piece.result]
        return result

    def astream(self, prompt: Prompt, **options: Unpack[Options]) -> AsyncGenerator[Piece, None]:
        """`stream`, for `async for`. Bad input is refused at the first read. Cancelling or closing
        it ends the request."""
        # The prompt is read later, by when the caller may have added to its list of messages.
        return _astream(self._model, list(prompt) if isinstance(prompt, list) else prompt, options)

    def score(self, prompt: Prompt, continuation: str | Sequence[int]) -> list[float]:
        """The log-probability of each of the continuation's tokens, after the prompt."""
        return self._model.score(prompt, continuation)

    def close(self) -> None:
        """Stop what is running and free the weights."""
        model, self._open = self._open, None
        if model:
            model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _model(self) -> LoadedModel:
        if self._open is None:
            raise ForetellError("this model has been closed")
        return self._open


def _generate_many(
    model: LoadedModel, prompts: Sequence[Prompt], options: Options, *, raises: bool
) -> list[Result | ForetellError]:
    outcomes: dict[int, Result | ForetellError] = {}

    @contextmanager
    def answering(index: int) -> Iterator[None]:
        try:
            yield
        except ForetellError as error:
            if raises:
                raise type(error)(f"prompts[{index}]: {error}") from error
            outcomes[index] = error.with_traceback(None)  # whose frames would keep the model

    requests = {}
    for index, prompt in enumerate(prompts):
        with answering(index):
            requests[index] = model.request(prompt, options)
    jobs = model.submit(requests.values())
    try:
        with tqdm(jobs, unit="prompt", leave=False, disable=None, delay=_QUIET_SECONDS) as shown:
            for job, index in zip(shown, requests, strict=True):
                with answering(index):
                    outcomes[index] = job.result()
    finally:
        cancel(jobs)
    return [outcomes[index] for index in range(len(prompts))]


def _stream(model: LoadedModel, request: Request) -> Generator[Piece, None, None]:
    yield from model.submit([request], _STREAM_LEAD)[0].pieces()


async def _astream(
    model: LoadedModel, prompt: Prompt, options: Options
) -> AsyncGenerator[Piece, None]:
    # Making a request renders and compiles, waits for the running pass, and may load a draft.
    request = await asyncio.to_thread(model.request, prompt, options)
    listener = model.listen([request], _STREAM_LEAD)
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
    chat_template: Location | None = None,
    cache_memory: int | str | None = None,
    cache: str | None = None,
    disk_cache: Literal["prefix", "all", False] = False,
    disk_cache_size: int | str = EngineConfig.disk_cache_size,
) -> LLM:
    """Load a hub id, a folder, a GGUF file, or a transformers model with its `tokenizer`."""
    spec = ModelSpec(
        model,
        draft=draft,
        adapter=adapter,
        weights=weights,
        backend=backend,
        device=device,
        revision=revision,
        max_context=max_context,
        compile=compile,
        tokenizer=tokenizer,
        chat_template=chat_template,
        cache=cache,
    )
    config = EngineConfig(
        threads=threads,
        cache_memory=cache_memory,
        disk_cache=disk_cache,
        disk_cache_size=disk_cache_size,
    )
    return LLM(Engine(config).load(spec))
