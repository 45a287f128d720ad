"""How replies are read, against templates and recorded outputs that others wrote.

    python conformance.py llama.cpp/models/templates

Each template renders a message, and the reply that it wrote must be read back as that message. If
`canitoolcall` is installed, its recorded outputs are then read with the format of their template.
"""

import importlib.util
import json
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from foretell.chat.chat import Asked, Chat
from foretell.chat.parser import ThinkTags
from foretell.chat.tools import Offer
from foretell.core.errors import ForetellError
from foretell.core.results import as_message
from foretell.text.tokenizer import Tokenizer

ARGUMENTS = {
    "days": 3,
    "note": 'Sa\u00efd said "hi" <b>\n  twice',
    "ports": ["Brest", "C\u00f3bh"],
    "precise": True,
    "zip": "02134",
}
TYPES = {
    "days": "integer",
    "note": "string",
    "ports": "array",
    "precise": "boolean",
    "zip": "string",
}
PROPERTIES = {key: {"type": kind, "description": key} for key, kind in TYPES.items()}
PROPERTIES["ports"]["items"] = {"type": "string"}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["days"]}
TOOLS = [{"name": "get_tides", "description": "Tides.", "parameters": SCHEMA}]
USER = {"role": "user", "content": "Tides, please."}
# For each model of the fixtures, by the start of its name, a template of the same format.
TEMPLATES = {
    "Qwen/Qwen3-Coder": "Qwen3-Coder",
    "Qwen/Qwen3.": "Qwen3.5-4B",
    "Qwen/Qwen3-": "Qwen-Qwen3-0.6B",
    "google/gemma-4": "google-gemma-4-31B-it",
    "meta-llama/Llama-3": "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai/Mistral-7B": "mistralai-Mistral-Nemo-Instruct-2407",
    "mistralai/": "mistralai-Ministral-3-14B-Reasoning-2512",
    "zai-org/GLM-4.5": "GLM-4.6",
    "zai-org/": "GLM-4.7-Flash",
    "deepseek-ai/DeepSeek-V3-": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai/DeepSeek-V3.1": "deepseek-ai-DeepSeek-V3.1",
    "deepseek-ai/DeepSeek-V3.2": "deepseek-ai-DeepSeek-V3.2",
    "deepseek-ai/DeepSeek-V4-": "deepseek-ai-DeepSeek-V4",
    "moonshotai/Kimi-K2": "moonshotai-Kimi-K2",
}


def chat_of(path: Path) -> Chat:
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {c: i for i, c in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}, []
        )
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=path.read_text()
    )
    return Chat(Tokenizer(path.stem, words), len(words), frozenset([words.eos_token_id]))


def read(prepared: Any, pieces: Iterable[str]) -> dict[str, Any]:
    parser = prepared.parser()
    parts = [part for piece in pieces for part in parser.push(piece, last=False)]
    return as_message([*parts, *parser.push("", last=True)])


def round_trip(chat: Chat) -> str:
    offer = Offer.read(TOOLS, None, None)
    call = {"id": "call_1", "function": {"name": "get_tides", "arguments": json.dumps(ARGUMENTS)}}
    turn = {
        "role": "assistant",
        "content": "",
        "reasoning_content": "Hm.",
        "tool_calls": [call] * 2,
    }
    result = {"role": "tool", "tool_call_id": "call_1", "content": "High at 06:10."}
    prepared = chat.prepare(Asked([USER], {}, offer, think=True))
    later = chat.prepare(Asked([USER, turn, result, result], {}, offer, think=True)).text
    if "get_tides" not in prepared.text or "06:10" not in later:
        return "MISREAD: the model does not see the tools or the result"
    if prepared.warnings:
        return "warned: " + ", ".join(prepared.warnings)
    count = 2 if chat.probes.takes_parallel_calls or not chat.probes.renders_calls else 1
    turns = [USER, turn | {"tool_calls": [call] * count}]
    whole = chat.prepare(Asked(turns, {"add_generation_prompt": False}, offer, think=True)).text
    asked, reply = (text.rpartition(USER["content"])[2] for text in (prepared.text, whole))
    shared = next((n for n in range(len(asked), 0, -1) if reply.startswith(asked[:n])), 0)
    shared = shared if shared == len(asked) else max(0, asked.rfind("<", 0, shared + 1))
    if prepared.parser().reasoning and "Hm." not in reply:  # the template drops past reasoning
        reply = reply[:shared] + "Hm." + chat.probes.think_tags.closer + reply[shared:]
    message = read(prepared, reply[shared:])
    calls = [each["function"] for each in message.get("tool_calls", ())]
    if [(c["name"], json.loads(c["arguments"])) for c in calls] != [
        ("get_tides", ARGUMENTS)
    ] * count:
        return f"MISREAD: {message} from {reply[shared:]!r}"
    if "Hm." in reply and message.get("reasoning_content") != "Hm.":
        return f"MISREAD: the reasoning of {reply[shared:][:80]!r}"
    return "read back" if chat.probes.call_format else "read back, in the general format"


def replay(folder: Path) -> None:
    """Each output is read whole and a character at a time, and judged by the suite's own checks."""
    from canitoolcall import checks, fixtures
    from canitoolcall.results import Observation, ParsedToolCall, ParseResult

    def parsed(message: dict[str, Any]) -> ParseResult:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = tuple(ParsedToolCall(each["name"], each["arguments"]) for each in functions)
        return ParseResult(message["content"], message.get("reasoning_content"), calls)

    chats = {name: chat_of(folder / f"{name}.jinja") for name in set(TEMPLATES.values())}
    families, scores = fixtures.load_families(), Counter[tuple[str, str]]()
    for fixture in fixtures.load_fixtures():
        name = next((v for k, v in TEMPLATES.items() if fixture.models[0].startswith(k)), None)
        status = "no such format"
        if name:
            tags = chats[name].probes.think_tags or ThinkTags()
            models = (
                m for m in families[fixture.family].reference_models if m.repo == fixture.models[0]
            )
            usual = next((model.default_generation_prompt for model in models), None)
            begun = fixture.generation_prompt or usual or ""
            opened = begun.rstrip().endswith(tags.opener)
            prepared = chats[name].prepare(Asked([USER], {}, Offer.read(fixture.tools, None, None)))
            parser = prepared.parser
            expected = replace(parser.args[0], opened=bool(opened), think=tags)
            prepared = replace(prepared, parser=partial(parser.func, expected))
            whole, streamed = (
                read(prepared, x) for x in ([fixture.raw_output], fixture.raw_output)
            )
            seen = Observation(nonstream=parsed(whole), streams={"token": parsed(streamed)})
            rows = checks.run_checks(fixture, families.get(fixture.family), seen)
            status = checks.case_status(rows).value
            if status == "fail":
                print(
                    fixture.id, next(row.detail for row in rows if row.status.value == "fail")[:150]
                )
        scores[fixture.family, status] += 1
    for (family, status), count in sorted(scores.items()):
        print(f"{family}: {count} {status}")


def main() -> None:
    folder, verdicts = Path(sys.argv[1]), Counter[str]()
    for path in sorted(folder.glob("*.jinja")):
        try:
            verdict = round_trip(chat_of(path))
        except ForetellError as error:
            verdict = f"refused: {error}"
        verdicts[verdict.partition(":")[0]] += 1
        print(f"{path.stem}: {verdict}")
    print(dict(verdicts))
    if importlib.util.find_spec("canitoolcall"):
        replay(folder)


if __name__ == "__main__":
    main()
