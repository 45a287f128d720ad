"""Models that are loaded when they are asked for, and unloaded when idle or in the way.

One thread loads them, one after another. A model that must go leaves the table first, so that a new
request for it waits for the next load, and is closed once its last request has ended.
"""

import gc
import logging
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from foretell.backends.machine import free_memory, own_memory, return_freed_memory
from foretell.checkpoints import hub
from foretell.core import checks
from foretell.core.background import on_loading
from foretell.core.budget import DEFAULT_SHARE
from foretell.core.errors import ForetellError, UnavailableError, cause_of
from foretell.runtime.engine import Engine
from foretell.runtime.loaded import LoadedModel
from foretell.settings.spec import EngineConfig, ModelSpec

log = logging.getLogger("foretell")

_CACHE_SHARE = 0.1  # of the memory, which weights leave for keys and values
_FIRST_GUESS = 1.15  # times its files: what a model takes with its draft, until that is measured
_CHECK_SECONDS = 1.0  # between looks for models that have been idle too long


@dataclass(eq=False)
class Resident:
    name: str
    size: int  # bytes of memory: a guess, until it is loaded
    model: Future[LoadedModel] = field(default_factory=Future)
    users: int = 0
    used: float = 0.0  # when it last was
    progress: float = 0.0  # of its loading


class Library:
    def __init__(
        self, spec: ModelSpec, config: EngineConfig, memory: str | int | None, keep_alive: float
    ) -> None:
        """`spec` is for every model, apart from its name. `memory` is for the whole process."""
        own = own_memory()
        total = checks.size("memory", memory) if memory else own + DEFAULT_SHARE * free_memory()
        self._room, self._is_strict = max(1, int(total - own)), bool(memory)
        self.engine = Engine(replace(config, cache_memory=config.cache_memory or self._room))
        self.engine.budget.idle_models = self
        self._spec = spec
        self._keep_alive = keep_alive
        self._residents: dict[str, Resident] = {}  # that new requests get
        # Those that hold memory: the residents, once they load, and any on their way out.
        self._holding: list[Resident] = []
        self._sizes: dict[str, int] = {}  # as they were measured
        self._changed = threading.Condition()
        self._loader = ThreadPoolExecutor(1, "foretell-loader")
        self._is_closed = False
        threading.Thread(target=self._expire, name="foretell-expiry", daemon=True).start()

    def find(self, name: str) -> Resident | None:
        return self._residents.get(name)

    @contextmanager
    def hold(self, name: str, file_bytes: int) -> Iterator[Future[LoadedModel]]:
        """The model is loaded if need be, and stays for as long as the block lasts."""
        with self._changed:
            if not (resident := self._residents.get(name)):
                size = self._sizes.get(name, int(_FIRST_GUESS * file_bytes))
                resident = self._residents[name] = Resident(name, size)
                resident.model.set_running_or_notify_cancel()  # so that no one user can cancel it
                self._loader.submit(self._load, resident)
            resident.users += 1
        try:
            yield resident.model
        finally:
            with self._changed:
                resident.users, resident.used = resident.users - 1, time.monotonic()
                self._changed.notify_all()

    @property
    def nbytes(self) -> int:
        """What unloading the idle models would give the caches."""
        budget = self.engine.budget
        return sum(each.size for each in self._idle()) if budget.ceiling < budget.limit else 0

    def drop_oldest(self) -> None:
        with self._changed:
            leaving = self._withdraw(self._idle()[:1])
        self._unload(leaving)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._loader.shutdown()
        self._unload(list(self._holding))
        self.engine.close()

    def _idle(self) -> list[Resident]:
        """The least recently used first."""
        idle = (each for each in list(self._residents.values()) if not each.users)
        return sorted((each for each in idle if each.model.done()), key=lambda each: each.used)

    def _withdraw(self, residents: list[Resident]) -> list[Resident]:
        return [self._residents.pop(each.name) for each in residents]

    def _load(self, resident: Resident) -> None:
        try:
            self._make_room(resident)
            resident.model.set_result(self._measured_load(resident))
        except Exception as error:
            with self._changed:
                self._withdraw([resident] * (self.find(resident.name) is resident))
            self._forget([resident])
            problem = f"the model could not be loaded: {cause_of(error)}"
            log.warning("%s: %s", resident.name, problem)
            resident.model.set_exception(UnavailableError(problem))

    def _make_room(self, resident: Resident) -> None:
        most = (1 - _CACHE_SHARE) * self._room
        if self._is_strict and resident.size > self._room:
            sizes = f"{resident.size / 1e9:.1f} GB, and --memory leaves {self._room / 1e9:.1f} GB"
            raise ForetellError(f"it needs about {sizes}")
        while True:
            with self._changed:
                if self._is_closed or not resident.users:
                    self._withdraw([resident])
                    raise ForetellError("nobody is waiting for it any more")
                if not self._holding or self._held + resident.size <= most:
                    self._holding.append(resident)
                    break
                staying = [each for each in self._holding if self.find(each.name) is each]
                if not staying:  # another thread is unloading them
                    self._changed.wait()
                    continue
                (leaving,) = self._withdraw([min(staying, key=lambda r: (r.users, r.used))])
                self._changed.wait_for(lambda: not leaving.users or self._is_closed)  # noqa: B023
            self._unload([leaving])
        self._set_ceiling()
        with self.engine.scheduler.between_rounds():
            self.engine.budget.shrink()

    def _measured_load(self, resident: Resident) -> LoadedModel:
        def report(share: float) -> None:
            resident.progress = max(resident.progress, share)
            if self._is_closed:
                raise ForetellError("the server is stopping")

        log.info("Loading %s", resident.name)
        budget = self.engine.budget
        before = own_memory() - budget.used
        on_loading.set(report)
        with hub.offline():
            model = self.engine.load(replace(self._spec, model=resident.name))
        return_freed_memory()
        measured = own_memory() - budget.used - before
        # Other models' requests may have freed memory meanwhile.
        least = self._sizes.get(resident.name, int(resident.size / _FIRST_GUESS))
        resident.size = self._sizes[resident.name] = max(measured, least)
        resident.used = time.monotonic()
        self._set_ceiling()
        return model

    def _unload(self, residents: list[Resident]) -> None:
        for each in residents:
            loaded, each.model = each.model, Future()
            if loaded.done():
                loaded.result().close()
                log.info("Unloaded %s", each.name)
            del loaded
        self._forget(residents)

    def _forget(self, residents: list[Resident]) -> None:
        if residents:
            gc.collect()  # a request that failed may still hold its model, in a cycle
            return_freed_memory()
        with self._changed:
            self._holding = [each for each in self._holding if each not in residents]
            self._set_ceiling()
            self._changed.notify_all()

    @property
    def _held(self) -> int:
        return sum(each.size for each in self._holding)

    def _set_ceiling(self) -> None:
        self.engine.budget.ceiling = max(self._room - self._held, int(_CACHE_SHARE * self._room))

    def _expire(self) -> None:
        while not self._is_closed and self._keep_alive < math.inf:
            time.sleep(min(_CHECK_SECONDS, max(self._keep_alive, 0.05)))
            with self._changed:
                since = time.monotonic() - self._keep_alive
                leaving = self._withdraw([each for each in self._idle() if each.used < since])
            self._unload(leaving)
