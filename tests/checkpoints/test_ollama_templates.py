"""Chat templates for Ollama's files. With LLAMA_CPP set, they are held to the published ones."""

import os
from itertools import product
from pathlib import Path

import pytest

import foretell
from foretell import ForetellError
from foretell.checkpoints.gguf.ollama_templates import read
from foretell.runtime.sources import Source
from foretell.text.templates import render

import hubs
import ollamas
from chats import RESULT, USER, calling
from handmade import write

SYSTEM, ANSWER = ({"role": role, "content": role[0].upper()} for role in ("system", "assistant"))
CHAT = [SYSTEM, USER, ANSWER, USER]
EACH_MESSAGE = "{{ range .Messages }}"


@pytest.fixture
def pull(tmp_path, monkeypatch):
    hubs.use_own_stores(tmp_path, monkeypatch)
    file = write(tmp_path / "m.gguf", template=None)

    def pulled(template=None, renderer="", model=file):
        layers = {"template": template.encode()} if template else {}
        return ollamas.pull("m", model=model, config={"renderer": renderer}, **layers)

    return pulled


@pytest.mark.parametrize(
    ("way", "text"),
    [
        (
            {"template": EACH_MESSAGE + "<start_of_turn>"},
            "<s><start_of_turn>user\nS\n\nTides?<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
            "<start_of_turn>user\nTides?<end_of_turn>\n<start_of_turn>model\n",
        ),
        (
            {"template": "{{ .Prompt }}", "renderer": "gemma4"},
            "<s><|turn>system\nS<turn|>\n<|turn>user\nTides?<turn|>\n<|turn>model\nA<turn|>\n"
            "<|turn>user\nTides?<turn|>\n<|turn>model\n<|channel>thought\n<channel|>",
        ),
        (
            {"template": EACH_MESSAGE + "<|channel|>"},
            "<|start|>developer<|message|># Instructions\n\nS\n\n<|end|><|start|>user<|message|>"
            "Tides?<|end|><|start|>assistant<|channel|>final<|message|>A<|end|>"
            "<|start|>user<|message|>Tides?<|end|><|start|>assistant",
        ),
        (
            {"template": EACH_MESSAGE + "[SYSTEM_PROMPT]"},
            "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]Tides?[/INST]A</s>[INST]Tides?[/INST]",
        ),
        (
            {"renderer": "lfm2"},
            "<s><|im_start|>system\nS<|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n<|im_start|>"
            "assistant\nA<|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n<|im_start|>assistant\n",
        ),
        (
            {"renderer": "olmo3-think"},
            "<|im_start|>system\nS You do not currently have access to any functions. <functions>"
            "</functions><|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n<|im_start|>assistant\nA"
            "<|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n<|im_start|>assistant\n<think>",
        ),
        (
            {"renderer": "nemotron-3-nano"},
            "<|im_start|>assistant\n<think></think>A<|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n",
        ),
        (
            {"renderer": "qwen3-vl-thinking"},
            "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n",
        ),
        (
            {"renderer": "qwen3.8"},
            "in the final answer.\n\nS<|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n<|im_start|>"
            "assistant\n<think>\n\n</think>\n\nA<|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n",
        ),
        (
            {"renderer": "qwen3.5"},
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n<|im_start|>"
            "assistant\nA<|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n",
        ),
        (
            {"template": "[INST] {{ if .System }}<<{{ .System }}>> {{ end }}{{ .Prompt }} [/INST]"},
            "[INST] <<S>> Tides? [/INST]A[INST] Tides? [/INST]",
        ),
        (
            {
                "template": '{{- if .System -}}\n "é" {{ else }}{%{{ end }}\n'
                "{{.Prompt}}>{{ .Response }}."
            },
            '"é" \nTides?>A.{%\nTides?>',
        ),
    ],
)
def test_a_chat_is_written_as_ollama_would(pull, way, text):
    name = pull(**way)
    assert Source.find(name).tokenizer.render_chat(CHAT, {}).endswith(text)
    with foretell.load(name, draft=None) as llm:
        assert llm.generate(CHAT, max_tokens=1).tokens


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "gemma4",
            '<|tool_call>call:tides{days:3,port:<|"|>Brest<|"|>}<tool_call|>'
            '<|tool_response>response:tides{value:<|"|>06:10<|"|>}<tool_response|>',
        ),
        (
            "olmo3",
            '<function_calls>tides(days=3, port="Brest")</function_calls><|im_end|>\n'
            "<|im_start|>environment\n06:10<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_a_call_and_its_result(name, text):
    assert render(read(name), name, [USER, calling(), RESULT], {"tools": TOOLS}).endswith(text)


@pytest.mark.parametrize("way", [{"template": EACH_MESSAGE}, {"renderer": "novel"}])
def test_a_chat_model_never_runs_without_a_template(pull, command, tmp_path, way):
    flags = ("-m", pull(**way), "--max-tokens", 1, "--draft", "none")
    ran = command("run", "hi", *flags)
    assert (ran.status, "--chat-template" in ran.err) == (1, True)
    (file := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    for more in (["--raw"], ["--chat-template", file]):
        assert command("run", "hi", *flags, *more).status == 0


def test_a_base_model_has_none_and_a_files_own_comes_first(pull, tmp_path):
    for template in (None, "{{ .Prompt }}"):
        with pytest.raises(ForetellError, match="has no chat template"):
            Source.find(pull(template)).tokenizer.render_chat(CHAT, {})
    name = pull(renderer="gemma4", model=write(tmp_path / "own.gguf"))
    assert Source.find(name).tokenizer.render_chat([USER], {}) == "<s>[user]Tides?[assistant]"


def test_a_batch_is_not_resumed_under_another_template(pull, command, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("hi")
    flags = ("-o", tmp_path / "out.jsonl", "--draft", "none", "--max-tokens", 1)
    templates = ("Q: {{ .Prompt }}", "Q: {{ .Prompt }}", "Ask: {{ .Prompt }}")
    assert [command("batch", prompts, "-m", pull(t), *flags).status for t in templates] == [0, 0, 1]


TEXT = {"type": "string", "description": "Some text."}
NESTED = {"type": "object", "properties": {"b": TEXT, "a": {"type": "number"}}, "required": ["a"]}
PROPERTIES = {
    "port": TEXT | {"nullable": True, "default": "Brest"},
    "state": TEXT | {"enum": ["high", "low"], "default": "low"},
    "days": {"type": "integer", "default": 3},
    "place": NESTED,
    "places": {"type": "array", "items": NESTED},
    "names": {"type": "array", "items": {"type": "string", "enum": ["a"]}},
    "anything": {"type": "array"},
    "options": {"type": "object"},
    "either": {"oneOf": [TEXT | {"default": "a"}, {"type": "boolean"}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": spec}}
    for name, spec in (("tides", SCHEMA), ("now", {"type": "object", "properties": {}}))
]
CALL = calling({"port": "Cóbh", "days": 3, "place": {"b": [1.5, "x"], "a": True}}, content="")
THOUGHT = {"reasoning_content": "Hmm."}
CHATS = [
    [USER],
    CHAT,
    [USER, ANSWER | THOUGHT, USER, {"role": "assistant", "content": "<think>a</think> b"}, USER],
    [SYSTEM, USER, CALL | THOUGHT, RESULT],
    [USER, CALL | THOUGHT, RESULT, CALL, RESULT, ANSWER, USER],
]
PUBLISHED = {
    "gemma": "google-gemma-2-2b-it",
    "gemma4": "google-gemma-4-31B-it",
    "gpt-oss": "openai-gpt-oss-120b",
    "lfm2": "LFM2.5-Instruct",
    "mistral": "mistralai-Ministral-3-14B-Reasoning-2512",
    "nemotron": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "qwen3-vl": "Qwen-Qwen2.5-7B-Instruct",  # whose format its Instruct models keep
    "qwen3.5": "Qwen3.5-4B",
}


@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP is not set")
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_familys_template_writes_what_the_published_one_does(name):
    folder = Path(os.environ["LLAMA_CPP"], "models/templates")
    published = (folder / f"{PUBLISHED[name]}.jinja").read_text()
    chats = {
        "gemma": CHATS[0:3:2],  # Gemma 2 takes no system message
        "gemma4": CHATS[:3],  # Google has since changed how a turn of calls ends
        # Without a system message, these write one of their own.
        **dict.fromkeys(("mistral", "qwen3-vl"), CHATS[1::2]),
    }
    for chat, tools, thinks in product(chats.get(name, CHATS), (None, TOOLS), (False, True)):
        given = {"tools": tools, "enable_thinking": thinks, "bos_token": "<s>", "eos_token": "</s>"}
        ours = render(read(name, marks_arguments=True), name, chat, given)
        assert ours == render(published, name, chat, given)
