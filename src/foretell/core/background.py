"""Work that nothing has to wait for, such as loading a draft."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import TypeVar

from huggingface_hub.utils.tqdm import tqdm

_Part = TypeVar("_Part")

# Told what share of a model's weights this thread has loaded.
on_loading = ContextVar[Callable[[float], None]]("on_loading", default=lambda share: None)
# Whether passes may be running while this thread loads a model.
beside_passes = ContextVar("beside_passes", default=False)


class _Abandoned(BaseException):
    """It passes the handlers that explain errors."""


class Background(threading.Thread):
    """It begins after `delay` seconds, or sooner if someone waits for it."""

    def __init__(self, work: Callable[[], object], delay: float) -> None:
        super().__init__(name="foretell-background")
        self._work: Callable[[], object] | None = work
        self._delay = delay
        self._wanted = threading.Event()
        self.is_abandoned = False
        self.start()

    def run(self) -> None:
        work, self._work = self._work, None
        beside_passes.set(True)
        self._wanted.wait(self._delay)
        with suppress(_Abandoned):
            stop_if_abandoned()
            if work:
                work()

    def wait(self) -> None:
        self._wanted.set()
        self.join()

    def abandon(self) -> None:
        """Waits only until it next calls `stop_if_abandoned`."""
        self.is_abandoned = True
        self.wait()


def loading(name: str, parts: Sequence[_Part]) -> Iterator[_Part]:
    """Each in turn, with the progress shown to whoever waits."""
    is_waited_for = threading.current_thread() is threading.main_thread()
    shown = tqdm(parts, f"Loading {name}", leave=False, disable=not is_waited_for or None)
    for index, part in enumerate(shown):
        stop_if_abandoned()
        on_loading.get()(index / len(parts))
        yield part


def stop_if_abandoned() -> None:
    if isinstance(thread := threading.current_thread(), Background) and thread.is_abandoned:
        raise _Abandoned
