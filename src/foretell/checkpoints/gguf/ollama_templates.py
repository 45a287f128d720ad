"""A Jinja chat template for a file of Ollama's that has none.

Ollama writes a chat with a Go template, or with code that it calls a renderer. A Go template of one
turn is translated. For the others there is each family's own format, in `templates/`.
"""

import json
import re
from pathlib import Path

from foretell.checkpoints.gguf.contents import Contents

_BY_RENDERER = {
    **dict.fromkeys(("gemma4", "gemma4-small", "gemma4-large"), "gemma4"),
    **dict.fromkeys(("lfm2", "lfm2-thinking"), "lfm2"),
    **dict.fromkeys(("olmo3", "olmo3.1", "olmo3-think", "olmo3-32b-think"), "olmo3"),
    **dict.fromkeys(("qwen3-vl-instruct", "qwen3-vl-thinking"), "qwen3-vl"),
    **dict.fromkeys(("qwen3.5", "qwen3.8"), "qwen3.5"),
    "nemotron-3-nano": "nemotron",
}
_BY_MARKER = {"<start_of_turn>": "gemma", "<|channel|>": "gpt-oss", "[SYSTEM_PROMPT]": "mistral"}
# For a model that names neither. Ollama's library has only chat models of these.
_BY_ARCHITECTURE = {"gemma3": "gemma", "gemma4": "gemma4", "gpt-oss": "gpt-oss"}
_REFUSAL = (
    "Ollama writes this model's chats in a way that is not implemented; "
    "give its Jinja template as chat_template, or with --chat-template"
)

_INCLUDE = re.compile(r'\{% include "(.+?)" %\}')
_ACTION = re.compile(r"\s*\{\{-\s(.*?)(?:\s-\}\}\s*|\}\})|\{\{(.*?)(?:\s-\}\}\s*|\}\})", re.DOTALL)
_ACTIONS = {
    "else": "{% else %}",
    "end": "{% endif %}",
    **{f".{field}": f"{{{{ {field} }}}}" for field in ("System", "Prompt", "Response")},
    **{f"if .{field}": f"{{% if {field} %}}" for field in ("System", "Prompt", "Response")},
}


def template_for(contents: Contents, renderer: str, go_template: str) -> str | None:
    """None for a base model. One that cannot be had refuses every chat, which would otherwise run
    as plain text."""
    is_raw = "".join(go_template.split()) in ("", "{{.Prompt}}")
    if not renderer and not is_raw and (turn := _translated(go_template)):
        return f"{{% macro turn(System, Prompt, Response) %}}{turn}{{% endmacro %}}{read('turns')}"
    if renderer:
        name = _BY_RENDERER.get(renderer)
    elif not is_raw:
        name = next((name for marker, name in _BY_MARKER.items() if marker in go_template), None)
    elif go_template or not (name := _BY_ARCHITECTURE.get(contents.architecture)):
        return None
    if not name:
        return f"{{{{ raise_exception({json.dumps(_REFUSAL)}) }}}}"
    return read(
        name,
        is_small="per_layer_token_embd.weight" in contents.tensors,
        marks_arguments="[ARGS]" in go_template and "[CALL_ID]" not in go_template,
        thinks="-think" in renderer,
        has_efforts=renderer == "qwen3.8",
        knows_itself=renderer in ("olmo3.1", "olmo3-think"),
    )


def read(name: str, **switches: bool) -> str:
    """The files' line breaks and indents are only for reading."""
    lines = (Path(__file__).parent / f"templates/{name}.jinja").read_text("utf-8").splitlines()
    text = _INCLUDE.sub(lambda found: read(found[1]), "".join(line.strip() for line in lines))
    return (
        "".join(f"{{% set {key} = {on} %}}" for key, on in switches.items() if key in text) + text
    )


def _translated(go_template: str) -> str | None:
    """None if it does more than write the three fields of a turn where they are given."""
    pieces, at = [], 0
    for found in _ACTION.finditer(go_template):
        if not (action := _ACTIONS.get(" ".join((found[1] or found[2] or "").split()))):
            return None
        pieces += [_literal(go_template[at : found.start()]), action]
        at = found.end()
    answer = [] if _ACTIONS[".Response"] in pieces else [_ACTIONS[".Response"]]
    return "".join([*pieces, _literal(go_template[at:]), *answer])


def _literal(text: str) -> str:
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"
