"""Bounds on a chat template, which is a program that comes with a checkpoint.

Jinja's sandbox keeps it from the machine, but lets it run for ever and fill the memory. So checks
are compiled into it: of the time in every loop and macro, and of the size of what it builds.
"""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.sandbox import SandboxedEnvironment

from foretell.core.errors import ForetellError

# Processor time, so that a busy machine refuses nothing. Most templates need under a millisecond
# a message, but Gemma 4's and some others look through the whole conversation for each message.
_LEAST_SECONDS, _SECONDS_A_MESSAGE, _MOST_SECONDS = 1.0, 0.01, 30.0
MOST_CHARACTERS = 1 << 26  # many times the longest context
_MOST_BITS = 1 << 12  # of a product or a power


class TemplateLimitError(ForetellError):
    """A chat template ran too long or built too much."""


@dataclass(slots=True)
class _Budget:
    name: str
    seconds: float
    started: float  # by the thread's clock
    next_look: float = 0.0  # by the wall's, which is cheaper to read

    def check_time(self) -> None:
        if time.monotonic() > self.next_look:
            left = self.started + self.seconds - time.thread_time()
            if left <= 0:
                raise self.error(f"ran for more than {self.seconds:.1f} s")
            self.next_look = time.monotonic() + left

    def check_size(self, size: int) -> None:
        if size > MOST_CHARACTERS:
            raise self.error(f"built a text or a list longer than {MOST_CHARACTERS:,}")

    def error(self, problem: str) -> TemplateLimitError:
        return TemplateLimitError(f"the chat template of {self.name} {problem}")


_BUDGET = ContextVar[_Budget]("budget")


def compile_checked(environment: SandboxedEnvironment, source: str) -> Template:
    environment.filters["checked"] = _checked
    environment.intercepted_binops = frozenset(("*", "**"))
    environment.binop_table |= {"*": _product, "**": _power}
    _insert_checks(tree := environment.parse(source))
    tree.set_environment(environment)
    return environment.from_string(tree)


def render_checked(template: Template, name: str, variables: Mapping[str, Any]) -> str:
    seconds = min(_LEAST_SECONDS + _SECONDS_A_MESSAGE * len(variables["messages"]), _MOST_SECONDS)
    budget, pieces, size = _Budget(name, seconds, time.thread_time()), [], 0
    token = _BUDGET.set(budget)
    try:
        for piece in template.generate(variables):
            budget.check_size(size := size + len(piece))
            pieces.append(piece)
    finally:
        _BUDGET.reset(token)
    return "".join(pieces)


def _insert_checks(tree: nodes.Template) -> None:
    """A value that grows step by step must be assigned or passed on, and is checked there."""

    def checked(value: nodes.Node | None) -> nodes.Filter:
        return nodes.Filter(value, "checked", [], [], None, None)

    for node in list(tree.find_all(nodes.Node)):
        match node:
            case nodes.For() | nodes.Macro() | nodes.CallBlock():
                node.body.insert(0, nodes.ExprStmt(checked(nodes.Const(None))))
            case nodes.Assign():
                node.node = checked(node.node)
            case nodes.AssignBlock():  # its filter has None for an input
                node.filter = checked(node.filter)
            case nodes.Keyword():
                node.value = checked(node.value)
            case nodes.Call():
                node.args = list(map(checked, node.args))
    tree.set_lineno(1)


@pass_context  # or Jinja would call it while it compiles
def _checked(context: Any, value: Any) -> Any:
    budget = _BUDGET.get()
    budget.check_time()
    if isinstance(value, str | list | tuple):
        budget.check_size(len(value))
    return value


def _product(left: Any, right: Any) -> Any:
    for repeated, times in ((left, right), (right, left)):
        if isinstance(repeated, str | list | tuple) and isinstance(times, int):
            _BUDGET.get().check_size(len(repeated) * times)
    if isinstance(left, int) and isinstance(right, int):
        _check_bits(left.bit_length() + right.bit_length())
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _check_bits(base.bit_length() * exponent)
    return base**exponent


def _check_bits(bits: int) -> None:
    if bits > _MOST_BITS:
        raise _BUDGET.get().error(f"computed a number of more than {_MOST_BITS:,} bits")
