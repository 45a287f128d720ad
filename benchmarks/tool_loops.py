"""A task that needs two tool calls in turn, through the OpenAI Agents SDK and the anthropic client.

Needs `pip install openai-agents anthropic`. The task is model-written, and thinking is off.
So are parallel calls: left to itself, the model makes both at once and guesses the id.
"""

import time
from collections.abc import Callable

import agents
import anthropic
import openai
from engines import UNPAIRED, Server, serve_command

RULES = "Use the tools, one call at a time. Never guess an id."
TASK = "Where is the latest order of ada@example.com? First find her latest order, then track it."

Run = tuple[str, list[tuple[int, int]]]  # the answer, and each turn's tokens of prompt and cached


def latest_order(email: str) -> str:
    """Gives the id of a customer's latest order."""
    return f"The latest order of {email} has the id B-58213."


def track_order(order_id: str) -> str:
    """Says where the order with this id is."""
    if order_id != "B-58213":
        return "There is no such order."
    return "Order B-58213 left the Rotterdam depot on Tuesday and will arrive in Lyon on Friday."


def with_agents_sdk(url: str) -> Run:
    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none"))
    tools = [agents.function_tool(each) for each in (latest_order, track_order)]
    settings = agents.ModelSettings(temperature=0, max_tokens=300, parallel_tool_calls=False)
    agent = agents.Agent(
        "clerk", instructions=RULES, tools=tools, model="local", model_settings=settings
    )
    result = agents.Runner.run_sync(agent, TASK)
    usages = [response.usage for response in result.raw_responses]
    return result.final_output, [
        (u.input_tokens, u.input_tokens_details.cached_tokens) for u in usages
    ]


def with_anthropic(url: str) -> Run:
    runner = anthropic.Anthropic(base_url=url, api_key="none").beta.messages.tool_runner(
        model="local",
        system=RULES,
        messages=[{"role": "user", "content": TASK}],
        tools=[anthropic.beta_tool(each) for each in (latest_order, track_order)],
        max_tokens=300,
        max_iterations=6,
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        extra_body={"temperature": 0},
    )
    messages = list(runner)
    usages = [(m.usage.input_tokens, m.usage.cache_read_input_tokens) for m in messages]
    return messages[-1].content[-1].text, [(fresh + cached, cached) for fresh, cached in usages]


def measure(client: Callable[[str], Run], draft: str) -> tuple[Run, float, float]:
    flags = ("--draft", draft, "--served-model-name", "local", "--no-think")
    with Server(serve_command(UNPAIRED, *flags)) as server:
        start = time.perf_counter()
        run = client(server.url)
        return run, time.perf_counter() - start, server.gauges()["decode_seconds_total"]


if __name__ == "__main__":
    for client in (with_agents_sdk, with_anthropic):
        (plain, *plain_times), (drafted, *times) = (measure(client, d) for d in ("none", "auto"))
        whole, decoding = (theirs / ours for theirs, ours in zip(plain_times, times, strict=True))
        print(
            f"{client.__name__}: {drafted[0]!r}\n  prompt and cached tokens by turn: {drafted[1]}"
        )
        print(f"  with no draft: {plain[1]}; same answer: {plain[0] == drafted[0]}")
        print(f"  {whole:.2f}x as a whole, {decoding:.2f}x decoding")
