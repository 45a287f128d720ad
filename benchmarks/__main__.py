"""Runs suites, and writes their tables to docs/performance.md as the figures come."""

import argparse
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import (
    blocks,
    clients,
    decoding,
    models,
    page,
    passes,
    quality,
    replay,
    restarts,
    scaling,
    starts,
)
from benchmarks.page import Table
from foretell.backends.machine import default_threads
from foretell.backends.native.model import new_processor

Suite = Callable[[argparse.Namespace], Iterator[Table]]


def gpu(flags: argparse.Namespace) -> Iterator[Table]:
    """The GPU back end on random weights, against the device's bandwidth and against torch."""
    from benchmarks.gpu import timings  # it imports wgpu

    return timings(flags)


def cuda(flags: argparse.Namespace) -> Iterator[Table]:
    """torch's compiled path on random weights. With no CUDA device, a rehearsal on tiny ones."""
    from benchmarks.cuda import timings  # it imports torch

    return timings()


# A suite yields a table whenever it has more figures. Its docstring is its help.
SUITES: dict[str, Suite] = {
    suite.__name__: suite
    for suite in (
        decoding.decode,
        decoding.long,
        decoding.low_bits,
        starts.start,
        restarts.restart,
        decoding.regret,
        clients.batch,
        decoding.baseline,
        scaling.scaling,
        passes.passes,
        passes.step,
        blocks.blocks,
        quality.perplexity,
        quality.formats,
        quality.accuracy,
        replay.replay,
        gpu,
        cuda,
    )
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {n:12}{suite.__doc__}" for n, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="+", choices=SUITES, metavar="SUITE")

    add = parser.add_argument_group("what runs").add_argument
    add("--prompts", type=Path, help="Spec-Bench's question.jsonl")
    add(
        "--models",
        nargs="+",
        help=f"in place of a suite's own: hub ids, paths, or {', '.join(models.KNOWN)}. "
        "Arguments of `load` may follow, as in 1.7B,weights=q4",
    )
    add("--draft", help="in place of the default drafters")
    add("--lookup", action="store_true", help="race lookup alone as well")
    add("--baseline", metavar="PYTHON", help="one that has another version of Foretell installed")
    add("--pythons", nargs="+", default=[], help="more environments of this version, for start")
    add("--threads", type=int, default=default_threads())

    add = parser.add_argument_group("how much").add_argument
    add("--per-task", type=int, default=2, help="prompts")
    add("--max-tokens", type=int, default=96)
    add("--documents", type=int, choices=(1, 2, 3), default=3, help="for long")
    add("--long-tokens", type=int, default=4000, help="of each long document")
    add("--clients", type=int, default=8)
    add("--rows", type=int, nargs="+", default=[1, 4, 6, 8, 16, 192], help="of a pass")
    add("--contexts", type=int, nargs="+", default=[128], help="tokens before a pass")
    add("--repeats", type=int, help="of each pass, of regret's loads, or of a batch's waves")
    add("--chunks", type=int, help="over which perplexity is taken")

    add = parser.add_argument_group("peers").add_argument
    add("--peers", type=Path, default=Path("peers"), help="the folder given to setup_peers.sh")
    add("--no-peers", action="store_true")
    add("--ik", type=Path, metavar="SERVER", help="ik_llama.cpp's llama-server")
    add("--llama", nargs="+", metavar="SETTING", help="llama.cpp's speculative flags, to try")
    add(
        "--fork",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME COMMAND", "SETTING"),
        help="a program like llama-server, with the flags that it always gets, and those to try. "
        'A setting with "draft" in it is given the 135M',
    )

    add = parser.add_argument_group("replay").add_argument
    add("--answers", type=Path, default=Path("answers.json"), help="recorded if it is not there")
    add("--vary", nargs="+", default=[], help="changes to try, as in core.tuning.PAYBACK=2")

    add = parser.add_argument_group("output").add_argument
    add("--page", type=Path, default=Path(__file__).parents[1] / "docs/performance.md")
    add("--no-write", action="store_true", help="only print")
    add("--fresh", action="store_true", help="drop the rows that this run does not measure")
    return parser.parse_args()


def processor(threads: int) -> str:
    """A virtual machine may hide the model's name, but not its numbers."""
    facts = dict(re.findall(r"(?m)^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    name = facts.get("model name", os.uname().machine)
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    count = "1 thread" if threads == 1 else f"{threads} threads"
    return f"{count} of {name}, with the `{new_processor(1).instruction_set}` kernels"


def run(suite: Suite, flags: argparse.Namespace) -> None:
    """Whatever stops it, the tables so far have been written, and are printed."""
    machine, tables = processor(flags.threads), dict[str, Table]()
    try:
        for table in suite(flags):
            earlier = tables[table.name].rows if table.name in tables else []
            table = table._replace(machine=table.machine or machine).after(earlier)
            tables[table.name] = table
            if table.is_published and not flags.no_write:
                page.write(flags.page, table, keep=not flags.fresh)
    finally:
        for name, table in tables.items():
            print(f"\n## {name}\n\n{table.markdown()}\n")


def main() -> None:
    flags, failed = parse(), []
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the engines are ended
    for name in flags.suites:
        try:
            run(SUITES[name], flags)
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
