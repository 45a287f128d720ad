"""A long system prompt, before and after a restart."""

import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from unittest import mock

from benchmarks import models, prompts
from benchmarks.page import Table
from foretell.core.cache_folder import CacheFolder

QUESTION = "Summarize the first of the texts above in detail."
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": PATH}}
    for name, text in {"read": "Reads a file.", "list": "Lists a folder."}.items()
]


def restart(flags: Namespace) -> Iterator[Table]:
    """The first token after twice --long-tokens of instructions, and again after a restart."""
    for model in models.chosen(flags, "3B-Q4_K_M"):
        with (
            tempfile.TemporaryDirectory() as home,
            mock.patch.dict(os.environ, XDG_CACHE_HOME=home),
        ):
            runs = []
            for _ in range(2):
                with model.load(disk_cache="prefix") as engine:
                    texts = (case.text for case in prompts.documents(flags, engine)[:2])
                    chat = [
                        {"role": "system", "content": "\n\n".join(texts)},
                        {"role": "user", "content": QUESTION},
                    ]
                    runs.append(engine.call("with_disk", chat, TOOLS, flags.max_tokens))
            size = sum(each.size for each in CacheFolder().files())
        cold, warm = runs
        row = {
            "Model": f"{model.label}, {cold['prompt_tokens']:,} tokens",
            "First token, s": f"{cold['first']:.1f}",
            "After a restart": f"{warm['first']:.2f}",
            "Sooner": f"{cold['first'] / warm['first']:.0f}x",
            "Same bits": "yes" if cold["output"] == warm["output"] else "NO",
            "GB": f"{size / 1e9:.2f}",
            "Writing, s": f"{cold['writing']:.2f}",
            "Of it, while decoding": f"{cold['overlap']:.2f} of {cold['decoding']:.1f}",
        }
        yield Table("restart", [row])
