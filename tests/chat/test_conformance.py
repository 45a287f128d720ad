"""How replies are read, against templates and recorded outputs that others wrote.

Set LLAMA_CPP to the folder of llama.cpp's source, which has the templates. The outputs are those
of the `canitoolcall` package.
"""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import tokenizers
import transformers

from foretell.chat.chat import Asked, Chat
from foretell.chat.parser import ThinkTags
from foretell.chat.tools import Offer
from foretell.core.errors import ForetellError
from foretell.core.results import as_message
from foretell.text.tokenizer import Tokenizer

SOURCE = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = pytest.mark.skipif(not SOURCE.name, reason="LLAMA_CPP is not set")

FOLDER = SOURCE / "models/templates"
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
REFUSED = {
    "Apriel-1.6-15b-Thinker-fixed": "marks its reasoning in an unknown way",
    "CohereForAI-c4ai-command-r-plus-tool_use": "the chat template refused",
    "Kimi-K3": "marks its reasoning in an unknown way",
    "fireworks-ai-llama-3-firefunction-v2": "the chat template refused",
    "muse-glimmer": "marks its reasoning in an unknown way",
    "upstage-Solar-Open-100B": "marks its reasoning in an unknown way",
}
# Outputs that are read otherwise than the package expects, beside those that a limit cut off: it
# expects no call then, where the parser has already streamed the call's start.
READ_OTHERWISE = {
    "deepseek/sglang-v4-self-closing-invoke",
    "deepseek/vllm-v3-malformed-missing-brace",
    "gemma4/sglang-text-around-call",
    "kimi/k2i-vllm-content-after-tool-section",
    "kimi/k2i-vllm-id-without-functions-prefix",
    "kimi/k2i-vllm-noise-between-markers",
    "llama/l3-sglang-text-before-python-tag",
    "mistral/vllm-v11-think-text",
    "qwen3-hermes/vllm-invalid-json-missing-brace",
}


def chat_of(name):
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {c: i for i, c in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}, []
        )
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    return Chat(Tokenizer(name, words), len(words), frozenset([words.eos_token_id]))


def read(prepared, pieces):
    parser = prepared.parser()
    parts = [part for piece in pieces for part in parser.push(piece, last=False)]
    return as_message([*parts, *parser.push("", last=True)])


def assert_read_back(chat):
    """The template renders a message, and the reply that it wrote is read as that message."""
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
    assert "get_tides" in prepared.text
    assert "06:10" in later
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
    assert [(c["name"], json.loads(c["arguments"])) for c in calls] == [
        ("get_tides", ARGUMENTS)
    ] * count
    assert "Hm." not in reply or message.get("reasoning_content") == "Hm."


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja")))
def test_a_templates_own_reply_is_read_back_or_it_is_refused(name):
    if name in REFUSED:
        with pytest.raises(ForetellError, match=REFUSED[name]):
            assert_read_back(chat_of(name))
    else:
        assert_read_back(chat_of(name))


def test_recorded_outputs_are_read_whole_and_a_character_at_a_time():
    checks, fixtures, results = (
        pytest.importorskip(f"canitoolcall.{name}") for name in ("checks", "fixtures", "results")
    )

    def parsed(prepared, pieces):
        message = read(prepared, pieces)
        functions = (call["function"] for call in message.get("tool_calls", ()))
        calls = tuple(results.ParsedToolCall(f["name"], f["arguments"]) for f in functions)
        return results.ParseResult(message["content"], message.get("reasoning_content"), calls)

    chats, families = {name: chat_of(name) for name in TEMPLATES.values()}, fixtures.load_families()
    failed = set()
    for fixture in fixtures.load_fixtures():
        model, family = fixture.models[0], families[fixture.family]
        chat = next((chats[v] for k, v in TEMPLATES.items() if model.startswith(k)), None)
        if not chat:
            continue
        usual = (m.default_generation_prompt for m in family.reference_models if m.repo == model)
        begun = fixture.generation_prompt or next(usual, None) or ""
        tags = chat.probes.think_tags or ThinkTags()
        prepared = chat.prepare(Asked([USER], {}, Offer.read(fixture.tools, None, None)))
        opened = begun.rstrip().endswith(tags.opener)
        expected = replace(prepared.parser.args[0], opened=opened, think=tags)
        prepared = replace(prepared, parser=partial(prepared.parser.func, expected))
        seen = results.Observation(
            nonstream=parsed(prepared, [fixture.raw_output]),
            streams={"token": parsed(prepared, fixture.raw_output)},
        )
        if checks.case_status(checks.run_checks(fixture, family, seen)).value == "fail":
            failed.add(fixture.id)
    assert {name for name in failed if "truncated" not in name} == READ_OTHERWISE
