"""A request to /v1/responses, as the messages and options of a chat."""

from functools import cached_property

from pydantic import BaseModel, ConfigDict

from foretell.core import checks
from foretell.core.errors import ForetellError
from foretell.server.bodies import Body, Effort, Many, with_effort
from foretell.server.encoding import Json
from foretell.server.toolbox import SEARCH, Address, Toolbox, is_offline_search
from foretell.server.unimplemented import refuse_unimplemented
from foretell.settings.options import Options

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_BRINGS_TOOLS = ("tool_search_output", "additional_tools")
_LOGPROBS = "message.output_text.logprobs"
_REASONING_NEUTRALS = {"context": ("auto",), "mode": ("standard",)}


class Reasoning(BaseModel):
    model_config = ConfigDict(extra="allow")

    effort: Effort | None = None


class ResponsesBody(Body):
    input: str | Many[Json]
    instructions: str | None = None
    tools: Many[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Json | None = None
    reasoning: Reasoning = Reasoning()
    include: Many[str] | None = None
    metadata: Json | None = None

    @cached_property
    def toolbox(self) -> Toolbox:
        """Items of the input may bring more tools, as the result of a search for them does."""
        items = [] if isinstance(self.input, str) else self.input
        more = (item.get("tools") for item in items if item.get("type") in _BRINGS_TOOLS)
        brought = [tool for tools in more if isinstance(tools, list) for tool in tools]
        return Toolbox([*(self.tools or ()), *brought])

    def options(self) -> Options:
        refuse_unimplemented(self.text or {}, {"verbosity": ("medium",)}, "text.")
        refuse_unimplemented(self.reasoning.model_extra or {}, _REASONING_NEUTRALS, "reasoning.")
        if _LOGPROBS in (self.include or ()):
            raise ForetellError(f"include cannot hold {_LOGPROBS}; /v1/chat/completions has them")
        return with_effort(super().options(), self.reasoning.effort) | {
            "tools": self.toolbox.functions,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def warnings(self) -> dict[str, str]:
        if any(map(is_offline_search, self.tools or ())):
            return {"web_search": "this server has no copy of the web, so it could find nothing"}
        return {}

    def turns(self) -> list[Json]:
        if stateful := [name for name in _STATEFUL if (self.model_extra or {}).get(name)]:
            raise ForetellError(f"this server stores nothing, so it takes no {stateful[0]}")
        turns = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        ):
            _add(turns, item, self.toolbox)
        if not turns:
            raise ForetellError("input is empty")
        return turns

    def _own_format(self) -> Json | None:
        given = (self.text or {}).get("format")
        if not isinstance(given, dict | None):
            raise checks.refusal("text.format", "an object", given)
        return given


def _add(turns: list[Json], item: Json, toolbox: Toolbox) -> None:
    """The items of one of the model's turns become one message."""

    def own_turn(*later_keys: str) -> Json:
        if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, later_keys)):
            turns.append({"role": "assistant", "content": ""})
        return turns[-1]

    def add_call(call_id: object, name: str, arguments: object) -> None:
        name = toolbox.name_of(Address(item.get("namespace"), name))
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        own_turn().setdefault("tool_calls", []).append(call)

    match {"type": "message", **item}:
        case {"type": "message", "role": "assistant", "content": content}:
            own_turn("content")["content"] = content
        case {"type": "message", "role": role, "content": content}:
            turns.append({"role": role, "content": content})
        case {"type": "reasoning"}:
            text = item.get("content") or item.get("summary")
            own_turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        case {"type": "function_call", "call_id": call_id, "name": str(name)}:
            add_call(call_id, name, item.get("arguments"))
        case {"type": "custom_tool_call", "call_id": call_id, "name": str(name), "input": text}:
            add_call(call_id, name, {"input": text})
        case {"type": "tool_search_call", "arguments": arguments}:
            add_call(item.get("call_id"), SEARCH, arguments)
        case {
            "type": "function_call_output" | "custom_tool_call_output",
            "call_id": call_id,
            "output": output,
        }:
            turns.append({"role": "tool", "tool_call_id": call_id, "content": output})
        case {"type": "tool_search_output", "tools": list(tools)}:
            found = [{"type": "tool_reference", "tool_name": n} for n in toolbox.names_in(tools)]
            content = found or "No tool was found."
            turns.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        case {"type": "additional_tools", "tools": list()}:
            pass
        case other:
            expected = "a whole message, reasoning, a tool's call or its output"
            raise checks.refusal("each item of input", expected, other["type"])
