"""The models that suites run, by the short names that `--models` takes."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.engines import SMALL, TARGET, Foretell


class Known(NamedTuple):
    label: str
    file: str | None = None  # in the folder that setup_peers.sh fills
    hub_id: str | None = None  # if Foretell loads this, and only the peers the file
    is_paired: bool = False  # it has the tokenizer of the 135M


KNOWN = {
    "135M": Known("135M, 16 bits", hub_id=SMALL),
    "1.7B": Known("1.7B, 16 bits", "target-bf16.gguf", TARGET, is_paired=True),
    "1.7B-Q8_0": Known("1.7B, Q8_0", "target-Q8_0.gguf", is_paired=True),
    "1.7B-Q4_K_M": Known("1.7B, Q4_K_M", "target-Q4_K_M.gguf", is_paired=True),
    **{
        f"1.7B-{kind}": Known(f"1.7B, {kind}", f"target-{kind}.gguf", is_paired=True)
        for kind in ("Q2_K", "Q3_K_M", "IQ3_XXS", "IQ2_M")
    },
    "3B-Q4_K_M": Known("3B, Q4_K_M", "unpaired-Q4_K_M.gguf"),
    "granite-Q4_K_M": Known("Granite 3.3 2B, Q4_K_M", "granite-Q4_K_M.gguf"),
    "mixture-Q8_0": Known("Granite 3.1 1B-A400M, Q8_0", "mixture-Q8_0.gguf"),
}
HEADLINE = ("1.7B-Q4_K_M", "3B-Q4_K_M", "1.7B")


class Model(NamedTuple):
    label: str
    arguments: dict[str, Any]  # for `foretell.load`
    file: Path | None = None  # for the peers
    is_paired: bool = True

    def load(self, python: str = sys.executable, **arguments: Any) -> Foretell:
        return Foretell(python, **self.arguments | arguments)


def find(flags: Namespace, name: str) -> Model:
    """A short name, a hub id or a path, and then any arguments: `1.7B,weights=q4`."""
    name, *settings = name.split(",")
    arguments = {"threads": flags.threads, **dict(each.split("=") for each in settings)}
    suffix = "".join(f", `{each}`" for each in settings)
    if known := KNOWN.get(name):
        file = flags.peers / known.file if known.file else None
        arguments["model"] = known.hub_id or str(file.resolve())
        label = name + suffix if settings else known.label
        return Model(label, arguments, file, known.is_paired)
    file = Path(name) if name.endswith(".gguf") else None
    return Model(Path(name).name + suffix, arguments | {"model": name}, file)


def chosen(flags: Namespace, *usual: str) -> list[Model]:
    """Those of `--models`, or else the suite's usual ones."""
    return [find(flags, name) for name in flags.models or usual]
