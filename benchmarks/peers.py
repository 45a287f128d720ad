"""llama.cpp and its forks, each plain and at the fastest of its speculative settings."""

import shlex
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks import prompts
from benchmarks.engines import Engine, Foretell, LlamaServer, Restarted
from benchmarks.models import Model
from benchmarks.race import WARM_UP_TOKENS, Contender, race

# llama.cpp's default matches 12 tokens and guesses 48, which seldom fires and is dear on a CPU.
# Three guesses make four rows, which is the tile of its quantized kernels.
LOOKUP = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
DRAFT = "--spec-type draft-simple,ngram-simple --spec-draft-n-max {} --spec-draft-p-min {}"
LLAMA_LOOKUP = f"--spec-type ngram-simple {LOOKUP}"
LLAMA_DRAFTS = (f"{DRAFT.format(3, 0.4)} {LOOKUP}", DRAFT.format(7, 0.6))
IK_LOOKUP = "--spec-type ngram-simple:n_max=3,ngram_size_n=3,ngram_size_m=3"
IK_DRAFTS = (
    f"{IK_LOOKUP} --spec-type draft:n_max=3,p_min=0.5",
    "--spec-type draft:n_max=7,p_min=0.6",
)
TRIAL_TASKS = ("explain", "code", "summarize")
CLOSE = 0.85  # of the fastest in a trial, which is too short to tell nearer ones apart
FLASH = ("off", "on")  # on a CPU, which decodes faster depends on the model and the context

Choice = tuple[str, str]  # of flash attention, and of speculative flags


class Peer(NamedTuple):
    name: str
    command: Sequence[object]
    settings: Sequence[str]  # flags to try


def llama_program(flags: Namespace, name: str) -> Path | None:
    program = flags.peers / "llama.cpp/build/bin" / name
    if not program.exists():
        print(f"LEFT OUT: llama.cpp, since {program} has not been built")
        return None
    return program


def named(flags: Namespace, model: Model) -> list[Peer]:
    if flags.no_peers or not model.file:
        return []
    forks = [Peer(name, shlex.split(words), own) for name, words, *own in flags.fork]
    if flags.ik:
        forks.append(_ik(flags.ik, model))
    if not (server := llama_program(flags, "llama-server")):
        return forks
    # llama.cpp refuses a draft with another tokenizer.
    settings = flags.llama or [LLAMA_LOOKUP, *(LLAMA_DRAFTS if model.is_paired else ())]
    return [*forks, Peer("llama.cpp", [server], settings)]


def _ik(server: Path, model: Model) -> Peer:
    """-rtr repacks the weights into a private copy, and bf16 only for AVX-512's own products."""
    repacks = "bf16" not in model.file.name or "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    settings = [IK_LOOKUP, *IK_DRAFTS]  # it translates for a draft with another tokenizer
    return Peer("ik_llama.cpp", [server, "-rtr"] if repacks else [server], settings)


def _drafts(setting: str) -> bool:
    return "draft" in setting


class Entrant:
    """A peer on one model."""

    def __init__(
        self, flags: Namespace, model: Model, peer: Peer, context: int, tokenizer: Foretell
    ) -> None:
        self.flags, self.model, self.peer, self.context = flags, model, peer, context
        self._warm_up = tokenizer.rendered(prompts.WARM_UP)
        self._cases = list(map(tokenizer.rendered, prompts.built_in(*TRIAL_TASKS)))

    def fastest(self, stack: ExitStack) -> list[Contender]:
        """Plain and speculative, with flash attention or without, whichever decodes faster."""
        speeds = self._trial([(flash, "") for flash in FLASH])
        flash, _ = max(speeds, key=speeds.get)
        speeds = self._speculative(flash)
        close = [each for each, speed in speeds.items() if speed >= CLOSE * max(speeds.values())]
        return [
            self._contender(flash, setting, stack.enter_context(self._start(flash, setting)))
            for setting in ("", *close)
        ]

    def of_each_kind(self, _: ExitStack) -> list[Contender]:
        """Plain, n-grams and a draft, each with flash attention and without.

        A short trial cannot tell which suits a long prompt, and so many servers would not fit in
        memory together.
        """
        return [
            self._contender(flash, setting, Restarted(partial(self._start, flash, setting)))
            for setting, flash in product(("", *self._speculative(FLASH[0])), FLASH)
        ]

    def _speculative(self, flash: str) -> dict[str, float]:
        """The speed of the fastest setting with a draft, and of the fastest with none."""
        speeds = self._trial([(flash, setting) for setting in self.peer.settings])
        fastest = {_drafts(setting): setting for _, setting in sorted(speeds, key=speeds.get)}
        return {setting: speeds[flash, setting] for _, setting in sorted(fastest.items())}

    def _trial(self, choices: Sequence[Choice]) -> dict[Choice, float]:
        """The decode speed of those that run, on prompts that are not timed."""
        contenders = {}
        with ExitStack() as stack:
            for choice in choices:
                try:
                    server = stack.enter_context(self._start(*choice))
                    contenders[choice] = self._contender(*choice, server)
                except OSError:
                    print(f"{traceback.format_exc(0)}LEFT OUT: {self.peer.name} with {choice}")
            if len(contenders) < 2:
                return dict.fromkeys(contenders, 1.0)
            print(f"Trying the settings of {self.peer.name}")
            list(race([*contenders.values()], self._cases, self.flags.max_tokens))
        for choice, contender in contenders.items():
            print(f"{contender.speed:6.1f} tok/s: {self.peer.name} with {choice}")
        return {choice: contender.speed for choice, contender in contenders.items()}

    def _start(self, flash: str, setting: str) -> LlamaServer:
        words = [*self.peer.command, "-m", self.model.file, "-t", self.flags.threads, "-np", 1]
        words += ["-c", self.context, "--cache-ram", 0, "--flash-attn", flash]
        words += shlex.split(setting)
        if _drafts(setting):  # ik_llama.cpp aborts unless one batch holds its draft's whole prompt
            words += ["-md", self.flags.peers / "draft-Q8_0.gguf", "-b", self.context]
        with ExitStack() as unless_warm:
            server = unless_warm.enter_context(LlamaServer(words))
            server.answer(self._warm_up, WARM_UP_TOKENS)
            unless_warm.pop_all()
        return server

    def _contender(self, flash: str, setting: str, engine: Engine) -> Contender:
        return Contender(self.peer.name, f"`{setting}`" if setting else "plain", engine, flash)
