"""A setting is declared once, as `name: Annotated[type, Setting(...)]`.

Its check, its flag, its field in an HTTP body and its column in a file all follow from that.
"""

import math
from dataclasses import KW_ONLY, dataclass, fields, replace
from enum import Flag
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from foretell.core import checks


class Place(Flag):
    """Where a setting can be given, besides Python."""

    NONE = 0
    FLAG = 1
    BODY = 2  # of every route that generates
    COLUMN = 4
    ALL = FLAG | BODY | COLUMN


@dataclass(frozen=True)
class Setting:
    help: str
    low: Any = 0  # of a number
    high: float = math.inf
    _: KW_ONLY
    default: Any = None  # in a dataclass, the field's own
    choices: tuple[str, ...] = ()
    places: Place = Place.ALL
    types: tuple[Any, ...] = ()  # from its annotation. A flag takes the first

    @property
    def kind(self) -> type | None:
        """Its type, if that is one plain type."""
        plain = [each for each in (bool, int, float, str) if {*self.types} - {NoneType} == {each}]
        return plain[0] if plain else None

    def check(self, name: str, value: object) -> Any:
        """A value with more structure is left to the code that reads it."""
        if self.choices:
            return checks.one_of(name, value, self.choices)
        if self.kind in (int, float):
            check = checks.integer if self.kind is int else checks.number
            return check(name, value, self.low, self.high)
        if self.kind is bool and value not in (True, False):
            raise checks.refusal(name, "True or False", value)
        if self.kind is str and not isinstance(value, str):
            raise checks.refusal(name, "text", value)
        return value


@cache
def declared(owner: Any, place: Place = Place.NONE) -> dict[str, Setting]:
    """The settings of a TypedDict or a dataclass that can be given in that place."""
    settings: dict[str, Setting] = {}
    for name, hint in get_type_hints(owner, include_extras=True).items():
        match get_args(hint):
            case [kind, Setting() as setting] if place in setting.places:
                if get_origin(kind) is Literal:
                    kind, setting = str, replace(setting, choices=get_args(kind))
                types = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
                default = getattr(owner, name, setting.default)
                settings[name] = replace(setting, types=types, default=default)
    return settings


def check_fields(instance: Any) -> None:
    settings = declared(instance.__class__)
    for name in (field.name for field in fields(instance) if field.name in settings):
        if (value := getattr(instance, name)) is not None or NoneType not in settings[name].types:
            settings[name].check(name, value)
