"""The models that a server offers, by the names that clients use."""

import difflib
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from starlette.exceptions import HTTPException

from foretell.runtime.catalog import CachedModel
from foretell.runtime.engine import Engine
from foretell.runtime.library import Library
from foretell.runtime.loaded import LoadedModel
from foretell.server.encoding import Json

_LISTING_SECONDS = 2.0  # for which a look at the disk serves, however many ask
_LONGEST_NAME = 300  # characters that are compared with the names that there are


class Offers(Protocol):
    """`listed` and `named` may read the disk."""

    @property
    def engine(self) -> Engine: ...

    def listed(self) -> dict[str, Json]:
        """What is known of each."""

    def named(self, name: str | None) -> str:
        """The model that a request means. It is a 404 if there is none."""

    def hold(self, name: str) -> AbstractContextManager[Future[LoadedModel]]: ...


class OneModel:
    def __init__(self, name: str, model: LoadedModel) -> None:
        self.engine = model.engine
        self._name = name
        self._model = model

    def listed(self) -> dict[str, Json]:
        return {self._name: {"max_model_len": self._model.requests.context, "loaded": True}}

    def named(self, name: str | None) -> str:
        if name and name != self._name:
            raise HTTPException(404, f"this server has only the model {self._name}")
        return self._name

    @contextmanager
    def hold(self, name: str) -> Iterator[Future[LoadedModel]]:
        ready = Future[LoadedModel]()
        ready.set_result(self._model)
        yield ready


class AllModels:
    """A request's name is only ever looked up in the listing, so it can reach no other file."""

    def __init__(
        self,
        library: Library,
        find: Callable[[], Iterable[CachedModel]],
        default: str,
        max_context: int | None = None,
    ) -> None:
        self.engine = library.engine
        self._library = library
        self._find = find
        self._default = default
        self._max_context = max_context
        self._found: dict[str, CachedModel] = {}
        self._known: dict[str, CachedModel] = {}  # also those whose files have gone since
        self._due = 0.0  # when the disk is next looked at

    def listed(self) -> dict[str, Json]:
        return {name: self._state(each) for name, each in self._listing().items()}

    def named(self, name: str | None) -> str:
        known = self._known.get(name := name or self._default)
        if (known and self._library.find(known.name)) or name in self._listing():
            return name
        nearest = _nearest(name[:_LONGEST_NAME].lower(), list(self._found))
        advice = f"the nearest are {', '.join(nearest)}" if nearest else "it has none"
        raise HTTPException(404, f"this server has no such model; {advice}")

    def hold(self, name: str) -> AbstractContextManager[Future[LoadedModel]]:
        return self._library.hold(self._known[name].name, self._known[name].bytes)

    def _listing(self) -> dict[str, CachedModel]:
        if time.monotonic() > self._due:
            found = {each.public_name: each for each in self._find() if each.can_run}
            self._known, self._found = self._known | found, found
            self._due = time.monotonic() + _LISTING_SECONDS
        return self._found

    def _state(self, model: CachedModel) -> Json:
        state = {"max_model_len": self._max_context or model.context, "bytes": model.bytes}
        if not (resident := self._library.find(model.name)):
            return state | {"loaded": False}
        if not (future := resident.model).done() or future.exception():
            return state | {"loaded": False, "loading": round(resident.progress, 2)}
        return state | {"loaded": True, "max_model_len": future.result().requests.context}


def _nearest(wanted: str, names: list[str]) -> list[str]:
    def closeness(name: str) -> tuple[bool, float]:
        return wanted in name.lower(), difflib.SequenceMatcher(None, wanted, name.lower()).ratio()

    return sorted(names, key=closeness, reverse=True)[:3]
