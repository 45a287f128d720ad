"""A fake model that says what it is told to, with real tokenizers, and model-written templates."""

import numpy as np
import tokenizers

from foretell import Lookup
from foretell.api import LLM
from foretell.runtime.building import Target
from foretell.runtime.engine import Engine
from foretell.runtime.sources import Source
from foretell.settings.spec import EngineConfig, ModelSpec

import tiny
from fakes import FakeModel

TOOLS_AS_JSON = "{% if tools %}<|open|>system\n{{ tools | tojson }}<|shut|>{% endif %}"
AS_HERMES = (
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>'
)
THOUGHT = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"


def template(call=AS_HERMES, tools=TOOLS_AS_JSON, thought=THOUGHT, begun=SWITCH):
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    turn = "<|open|>{{ m.role }}{{ '\n' }}" + thought + "{{ m.content }}" + calls + "<|shut|>"
    prompt = "{% if add_generation_prompt %}<|open|>assistant\n" + begun + "{% endif %}"
    return tools + "{% for m in messages %}" + turn + "{% endfor %}" + prompt


def tool(name, **properties):
    fields = {key: {"type": v} if isinstance(v, str) else v for key, v in properties.items()}
    parameters = {"type": "object", "properties": fields, "required": list(fields)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def words(text=None, special=(), added=("<think>", "</think>")):
    result = tiny.tokenizer(template=text or template())
    result.add_tokens(
        [tokenizers.AddedToken(t, special=True) for t in ("<|open|>", "<|shut|>", *special)]
    )
    result.add_tokens([tag for tag in added if tag not in special])
    return result


def loaded(folder, says, tokenizer=None):
    """`says` is the answer, or a function of the prompt. Pushed off it, the model finds its place
    again after the last tag that it shares with it, and else says random things."""
    tokenizer = tokenizer or words()
    spec = ModelSpec(folder, draft=Lookup(2, 3), tokenizer=tokenizer)
    marker = tokenizer.encode("<|open|>", add_special_tokens=False)[0]
    prompts = []

    def logits_after(history):
        start = max((len(p) for p in prompts if tuple(history[: len(p)]) == p), default=0)
        answer = says(tokenizer.decode(history[:start])) if callable(says) else says
        script = tokenizer.encode(answer + "<|shut|>", add_special_tokens=False)
        said = history[start:]
        tags = [at for at, token in enumerate(said) if token > marker and token in script]
        if tags and said != script[: len(said)]:
            script, said = script[script.index(said[tags[-1]]) :], said[tags[-1] :]
        values = np.random.default_rng(len(history)).standard_normal(len(tokenizer))
        values[tokenizer.encode('"]})<,', add_special_tokens=False)] += 2.5
        if said == script[: len(said)] and len(said) < len(script):
            values[script[len(said)]] = 30
        return values

    fake = FakeModel(logits_after, len(tokenizer), context=4000)
    engine = Engine(EngineConfig(prefix_bytes=1 << 20))
    model = engine.add(Target(spec, Source.of(spec), fake, engine.pool))
    submit = model.submit

    def recording(requests, *rest):
        prompts.extend(request.prompt for request in requests)
        return submit(requests, *rest)

    model.submit, model.prompts = recording, prompts
    return model


def actor(folder, says="Hi.", tokenizer=None):
    return LLM(loaded(folder, says, tokenizer))


def last_prompt(llm):
    return llm.tokenizer.decode(llm._model.prompts[-1])
