"""The small model that drafts for each well-known family."""

import re

# Matched against the end of a hub id or of a folder's path. The tokenizers are compared on loading.
_SIBLINGS = {
    r"SmolLM2-(?:360M|1\.7B)(-Instruct)?": r"HuggingFaceTB/SmolLM2-135M\1",
    r"Qwen2\.5(-Coder)?-(?:1\.5|3|7|14|32|72)B(-Instruct)?": r"Qwen/Qwen2.5\1-0.5B\2",
    r"Qwen2-(?:1\.5|7|72)B(-Instruct)?": r"Qwen/Qwen2-0.5B\1",
    r"Qwen3-(?:4|8|14|32)B(-Base)?(?:-Instruct-2507|-Thinking-2507)?": r"Qwen/Qwen3-0.6B\1",
    r"(?:Meta-)?Llama-3(?:\.\d)?-(?:3|8|70)B(-Instruct)?": r"meta-llama/Llama-3.2-1B\1",
    r"gpt2-(?:medium|large|xl)": "distilbert/distilgpt2",
}


def sibling_of(name: str) -> str | None:
    last = name.rstrip("/").rpartition("/")[2]
    for pattern, sibling in _SIBLINGS.items():
        if match := re.fullmatch(pattern, last):
            return match.expand(sibling)
    return None
