"""Checks on the values that users give."""

import math
import re
import reprlib
from collections.abc import Collection, Sequence
from numbers import Integral, Real

from foretell.core.errors import ForetellError

_SIZE = re.compile(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])(I?))?B?\s*", re.IGNORECASE)


def refusal(name: str, expected: str, value: object) -> ForetellError:
    return ForetellError(f"{name} must be {expected}, not {reprlib.repr(value)}")


def _range(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"


def integer(name: str, value: object, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise refusal(name, f"an integer {_range(low, high)}", value)
    return int(value)


def number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or value < low or not value <= high:
        raise refusal(name, f"a number {_range(low, high)}", value)
    return float(value)


def size(name: str, value: object) -> int:
    """Bytes, from a number or from text such as "4GB" or "512 MiB"."""
    if isinstance(value, str) and (match := _SIZE.fullmatch(value)):
        power = " KMGT".index((match[2] or " ").upper())
        count = float(match[1]) * (1024 if match[3] else 1000) ** power
    else:
        count = float(value) if isinstance(value, Real) and not isinstance(value, bool) else 0
    if not 1 <= count < math.inf:
        raise refusal(name, 'a positive number of bytes, or a size such as "4GB"', value)
    return int(count)


def size_of(count: float) -> str:
    """Bytes as text, which `size` reads back."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def texts(name: str, value: object) -> tuple[str, ...]:
    """None, one string or several."""
    values = [value] if isinstance(value, str) else value or []
    if not isinstance(values, Sequence) or not all(isinstance(v, str) and v for v in values):
        raise refusal(name, "a non-empty string or a list of them", value)
    return tuple(values)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refusal(name, "one of " + ", ".join(choices), value)
    return value
