"""`foretell chat`."""

import math
import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from foretell.api import LLM
from foretell.cli.flags import (
    FOR_ANY_MODEL,
    FOR_ONE_MODEL,
    DiskFlags,
    DisplayFlags,
    DraftFlag,
    DraftFlags,
    ModelFlags,
    SamplingFlags,
    completed,
)
from foretell.cli.markdown import show_markdown
from foretell.cli.terminal import note, note_limit, show_answer, show_prefill, summary
from foretell.cli.transcript import Transcript
from foretell.cli.turns import is_interactive, read_turns
from foretell.core.errors import ContextLengthError, ForetellError
from foretell.core.results import Stats
from foretell.prompts.rows import as_prompt
from foretell.runtime.catalog import cached_models
from foretell.runtime.downloads import fetch
from foretell.runtime.loaded import LoadedModel
from foretell.runtime.sources import Source
from foretell.settings.options import Options, for_any_prompt
from foretell.settings.spec import ModelSpec
from foretell.text.tokenizer import Message, Prompt

_HELP = """\
/system [TEXT]      Set the system prompt, or remove it
/think [on|off|N]   Switch reasoning, or allow it N tokens
/model [NAME]       Go on with another model, or list them
/retry              Answer the last turn again
/stats              Show the figures of the last answer and of the chat
/save FILE          Save the chat as JSON
/load FILE          Go on with a saved chat
/trim               Let the oldest turns go whenever the context is full
/clear              Start afresh
/exit               Leave, as Ctrl-D does
Alt-Enter starts a new line. Ctrl-C stops an answer."""
_ANSWER_SHARE, _MOST_RESERVED = 0.25, 2048  # of the context, and tokens, kept free for an answer
_RETRY_TEMPERATURE = 0.7  # in place of greedy decoding, which would give the same answer


def chat(
    target: ModelFlags,
    sampling: SamplingFlags,
    display: DisplayFlags,
    disk: DiskFlags,
    draft: DraftFlag = "auto",
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    raw: Annotated[bool, Option("--raw", help="Join the turns with no chat template.")] = False,
) -> None:
    """Talk with a model. Each turn reuses the cache of the turns before it."""
    options = sampling.options()
    options["trace"] = display.trace or display.color
    load = partial(_load, target, draft, disk)
    model = load(target.spec.model)
    if not raw and not model.tokenizer.has_chat_template:
        note(f"{model.name} has no chat template, so the turns are run raw")
    with closing(Session(load, model, options, display, raw, Transcript(system))) as session:
        # A bad setting ends the command; a bad turn does not.
        model.requests.build([0], for_any_prompt(options))
        del model  # or /model could not free it
        note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        failed = False
        for text in read_turns([*session.commands, "/exit"]):
            if text == "/exit":
                break
            try:
                session.handle(text)
            except KeyboardInterrupt:
                note("Stopped; that turn is forgotten.")
            except ForetellError as error:
                note(f"foretell: {error}")
                failed = True
    if failed and not is_interactive():
        raise Exit(1)


def _load(target: ModelFlags, draft: str, disk: DiskFlags, name: str) -> LoadedModel:
    """The flags that were given for one model in particular do not go to another."""
    if name != target.spec.model:
        dropped: dict[str, Any] = dict.fromkeys(FOR_ONE_MODEL)
        spec = replace(target.spec, model=name, **dropped)
        target = ModelFlags(spec, target.config, DraftFlags())
        draft = draft if draft in FOR_ANY_MODEL else "auto"
    model = target.loader(draft, late_drafts=True, **disk.config)()
    model.on_prefill = show_prefill
    return model


@dataclass
class Session:
    load: Callable[[str], LoadedModel]
    model: LoadedModel
    options: Options
    display: DisplayFlags
    asks_raw: bool
    transcript: Transcript
    answers: list[Stats] = field(default_factory=list)
    trims: bool = False  # old turns may be left out of a prompt

    @property
    def llm(self) -> LLM:
        return LLM(self.model)

    @property
    def raw(self) -> bool:
        return self.asks_raw or not self.model.tokenizer.has_chat_template

    def close(self) -> None:
        with suppress(AttributeError):  # if the last model could not be loaded again
            self.model.close()

    @property
    def commands(self) -> dict[str, Callable[[str], None]]:
        return {
            "/help": lambda _: note(_HELP),
            "/system": self._system,
            "/think": self._think,
            "/model": self._switch,
            "/retry": self._retry,
            "/stats": self._stats,
            "/save": self._save,
            "/load": self._load,
            "/trim": self._trim,
            "/clear": self._clear,
        }

    def handle(self, text: str) -> None:
        word, *rest = text.split(maxsplit=1)
        if word in self.commands:
            self.commands[word]("".join(rest))
        elif is_interactive() and text.startswith("/") and text[1:].isalpha():
            raise ForetellError(f"there is no command {text}; /help lists them")
        else:
            self._answer(self.transcript, {"role": "user", "content": text}, self.options)

    def _answer(self, past: Transcript, turn: Message, options: Options) -> None:
        """The transcript changes only once the answer is whole."""
        first = self._first_to_send(past, turn, options)
        pieces = self.llm.stream(self._prompt([*past.messages[first:], turn]), **options)
        if gone := sum(each["role"] == "user" for each in past.messages[past.dropped : first]):
            turns = "turn is" if gone == 1 else f"{gone} turns are"
            note(f"The context is full, so the oldest {turns} dropped")
        with closing(pieces):
            if is_interactive() and not self.raw and not options.get("trace"):
                result = show_markdown(pieces)
            else:
                result = show_answer(pieces, color=self.display.color, trace=self.display.trace)
        self.transcript = replace(
            past, messages=[*past.messages, turn, result.message], dropped=first
        )
        self.answers.append(result.stats)
        note_limit(result, self.llm.max_context)
        note(summary(result.stats) + "\n" * is_interactive(), dim=True)

    def _first_to_send(self, past: Transcript, turn: Message, options: Options) -> int:
        context = self.llm.max_context
        if self.trims:
            reserved = min(
                options.get("max_tokens") or context, _ANSWER_SHARE * context, _MOST_RESERVED
            )
            return past.first_to_send(turn, self._length, context - int(reserved))
        if self._length([*past.messages, turn]) > context >= self._length([turn]):
            raise ForetellError(
                f"the context of {context} tokens is full; "
                "/trim lets the oldest turns go, and /clear starts afresh"
            )
        return 0

    def _prompt(self, messages: list[Message]) -> Prompt:
        system = self.transcript.system
        if self.raw:
            return "\n".join(filter(None, [system, *(each["content"] for each in messages)]))
        return as_prompt(messages, raw=False, system=system)

    def _length(self, messages: list[Message]) -> float:
        try:
            return len(self.model.requests.build(self._prompt(messages), self.options).prompt)
        except ContextLengthError:
            return math.inf

    def _system(self, text: str) -> None:
        self.transcript.system = text or None
        note("The system prompt is set" if text else "There is no system prompt now")

    def _think(self, setting: str) -> None:
        switches = {"on": True, "off": False, "": self.options.get("think") is False}
        if setting not in switches and not setting.isdecimal():
            raise ForetellError("/think takes on, off or a number of tokens")
        think = self.options["think"] = switches[setting] if setting in switches else int(setting)
        note(f"Reasoning is {'on' if think else 'off'}, for a model that can reason")

    def _switch(self, name: str) -> None:
        """One model is freed before the next is loaded, since two may not fit."""
        if not name:
            names = (each.name for each in cached_models() if each.can_run)
            note("\n".join([f"This is {self.model.name}. On this machine:", *names]))
            return
        name, last = completed(name.strip("'\"")), self.model.target.spec.model
        fetch(Source.of(ModelSpec(name)))
        self.close()
        del self.model
        try:
            self.model = self.load(name)
        except (ForetellError, KeyboardInterrupt):
            self.model = _or_exit(self.load, last)
            raise
        note(f"Now talking with {name}" + ", raw" * self.raw)

    def _retry(self, _: str) -> None:
        messages = self.transcript.messages
        last = max((at for at, each in enumerate(messages) if each["role"] == "user"), default=None)
        if last is None:
            raise ForetellError("there is no turn to answer again")
        options = self.options | {"seed": None}
        if not self.model.requests.build([0], for_any_prompt(options)).sampling.temperature:
            note(f"Sampling at temperature {_RETRY_TEMPERATURE}, since greedy would say the same")
            options["temperature"] = _RETRY_TEMPERATURE
        past = replace(
            self.transcript, messages=messages[:last], dropped=min(last, self.transcript.dropped)
        )
        self._answer(past, messages[last], options)

    def _stats(self, _: str) -> None:
        note(f"{self.model.name}, with the draft {self.llm.draft}")
        if self.answers:
            last, tokens = self.answers[-1], sum(each.new_tokens for each in self.answers)
            used = last.prompt_tokens + last.new_tokens
            note(
                f"Last prompt: {last.prompt_tokens} tokens, {last.cached_tokens} of them cached, "
                f"in {last.prefill_seconds:.1f} s"
            )
            note(f"Last answer: {summary(last)}")
            note(f"Context: {used} of {self.llm.max_context} tokens. Written in all: {tokens}")

    def _save(self, name: str) -> None:
        self.transcript.save(_path(name))
        note(f"Saved {len(self.transcript.messages)} messages")

    def _load(self, name: str) -> None:
        self.transcript = Transcript.load(_path(name))
        note(f"Loaded {len(self.transcript.messages)} messages")

    def _trim(self, _: str) -> None:
        self.trims = True
        note("The oldest turns will be dropped whenever the context is full")

    def _clear(self, _: str) -> None:
        self.transcript = Transcript(self.transcript.system)


def _or_exit(load: Callable[[str], LoadedModel], name: str) -> LoadedModel:
    try:
        return load(name)
    except (ForetellError, KeyboardInterrupt) as error:
        note(f"foretell: {name} could not be loaded again: {error}")
        raise Exit(1) from None


def _path(name: str) -> Path:
    """A file that is dragged into a terminal comes in quotes."""
    if not name:
        raise ForetellError("give a file's name, as in /save chat.json")
    return Path(os.path.expanduser(name.strip("'\"")))
