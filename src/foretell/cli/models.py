"""`foretell models`."""

import json
import textwrap
from dataclasses import asdict

from foretell.architectures.families import FAMILIES, MULTIMODAL
from foretell.cli.flags import JsonFlag
from foretell.cli.terminal import print_table
from foretell.core.checks import size_of
from foretell.runtime.catalog import cached_models


def models(as_json: JsonFlag = False) -> None:
    """List the native families, and the models on this machine with how each would run."""
    families, cached = sorted([*FAMILIES, *MULTIMODAL]), cached_models()
    if as_json:
        print(json.dumps({"families": families, "models": list(map(asdict, cached))}, indent=2))
        return
    print(textwrap.fill(f"The native back end runs {', '.join(families)}."), end="\n\n")
    if not cached:
        print("The Hugging Face cache holds no language model yet.")
        return
    print_table(
        "In the Hugging Face cache, LM Studio and Ollama",
        ["model", "family", "size", "back end", "draft"],
        (
            [each.name, each.family, size_of(each.bytes), each.backend, each.draft]
            for each in cached
        ),
    )
