"""llama.cpp and its forks, each plain and at the fastest of its speculative settings."""

import shlex
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks import prompts
from benchmarks.engines import Case, LlamaServer
from benchmarks.models import Model
from benchmarks.race import Contender, race, warm_up

# llama.cpp's default matches 12 tokens and guesses 48, which seldom fires and is dear on a CPU.
# Three guesses make four rows, which is the tile of its quantized kernels.
LOOKUP = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
DRAFT = "--spec-type draft-simple,ngram-simple --spec-draft-n-max {} --spec-draft-p-min {}"
LLAMA_LOOKUP = f"--spec-type ngram-simple {LOOKUP}"
LLAMA_DRAFTS = (f"{DRAFT.format(3, 0.4)} {LOOKUP}", DRAFT.format(7, 0.6))
IK_LOOKUP = "--spec-type ngram-simple:n_max=3,ngram_size_n=3,ngram_size_m=3"
IK_DRAFT = f"{IK_LOOKUP} --spec-type draft:n_max=3,p_min=0.5"
TRIAL_TASKS = ("explain", "code", "summarize")
TRIAL_TOKENS = 32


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
    # On a CPU, llama.cpp's flash attention halves its decode speed at 5,000 tokens. It refuses a
    # draft with another tokenizer.
    command = [server, "--flash-attn", "off"]
    settings = flags.llama or [LLAMA_LOOKUP, *(LLAMA_DRAFTS if model.is_paired else ())]
    return [*forks, Peer("llama.cpp", command, settings)]


def _ik(server: Path, model: Model) -> Peer:
    """-rtr repacks the weights into a private copy, and bf16 only for AVX-512's own products."""
    repacks = "bf16" not in model.file.name or "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    settings = [IK_LOOKUP, IK_DRAFT] if model.is_paired else [IK_LOOKUP]
    return Peer("ik_llama.cpp", [server, "-rtr"] if repacks else [server], settings)


def enter(
    stack: ExitStack,
    flags: Namespace,
    model: Model,
    peer: Peer,
    context: int,
    rendered: Callable[[Case], Case],
) -> list[Contender]:
    """Its contenders, warm. The settings are chosen by a race on prompts that are not timed."""

    def start(setting: str) -> Contender:
        words = [*peer.command, "-m", model.file, "-t", flags.threads, "-c", context, "-np", 1]
        words += ["--cache-ram", 0, *shlex.split(setting)]
        if "draft" in setting:
            words += ["-md", flags.peers / "draft-Q8_0.gguf"]
        server = stack.enter_context(LlamaServer(words))
        contender = Contender(peer.name, f"`{setting}`" if setting else "plain", server)
        warm_up([contender], rendered(prompts.WARM_UP))
        return contender

    plain, others = start(""), []
    for setting in peer.settings:
        try:
            others.append(start(setting))
        except OSError:
            print(f"{traceback.format_exc(0)}LEFT OUT: {peer.name} cannot run with {setting}")

    if len(others) <= 2:
        return [plain, *others]
    print(f"Trying the settings of {peer.name}")
    cases = [rendered(case) for case in prompts.built_in(*TRIAL_TASKS)]
    list(race(others, cases, min(TRIAL_TOKENS, flags.max_tokens)))
    winner, *losers = sorted(others, key=lambda each: -each.speed)
    for each in (winner, *losers):
        print(f"{each.speed:6.1f} tok/s: {each.name}, {each.setting}")
    for each in losers:
        each.engine.close()
    winner.answers.clear()
    return [plain, winner]
