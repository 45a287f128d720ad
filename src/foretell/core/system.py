"""What differs between Windows and the other systems."""

import ctypes
import sys
from collections.abc import Callable
from io import FileIO
from typing import Any

IS_WINDOWS = sys.platform == "win32"

if sys.platform == "win32":
    import msvcrt

    _PAST_THE_END = 1 << 40  # a lock keeps readers out too, so it is on a byte that none will read

    def try_lock(file: FileIO) -> bool:
        """Until it is closed, or its process ends."""
        file.seek(_PAST_THE_END)
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def address_space_limit() -> int | None:
        return None

    def c_function(name: str) -> Callable[..., Any] | None:
        return None

else:
    import fcntl
    import resource

    def try_lock(file: FileIO) -> bool:
        """Until it is closed, or its process ends."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def address_space_limit() -> int | None:
        limit = resource.getrlimit(resource.RLIMIT_AS)[0]
        return None if limit == resource.RLIM_INFINITY else limit

    def c_function(name: str) -> Callable[..., Any] | None:
        """One of the libraries that this process has loaded, if any has it."""
        return getattr(ctypes.CDLL(None), name, None)
