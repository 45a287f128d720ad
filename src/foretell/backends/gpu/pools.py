"""The memory that a model's caches share."""

import threading
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foretell.backends.gpu.device import Buffer, Device
from foretell.backends.gpu.sizes import round_up

_GROWTH = 1.25  # of a pool that is full. Growing copies it, and it never shrinks


class Pool:
    """Numbered slots of one size, each with its share of every layer's buffer.

    Any thread, and the collector, may release slots.
    """

    def __init__(self, device: Device, step: int) -> None:
        self._device, self._step = device, step
        self.layers: list[tuple[Buffer, int]] = []  # with the bytes of a slot
        self.slot_bytes = self.capacity = 0
        self._users = np.zeros(0, np.int32)
        self._free: list[int] = []  # the next is last
        self._released = deque[Any]()
        self._lock = threading.Lock()

    def used(self) -> int:
        """It first takes back what has been released."""
        with self._lock:
            if released := [self._released.popleft() for _ in range(len(self._released))]:
                slots, times = np.unique(np.concatenate(released), return_counts=True)
                self._users[slots] -= times
                self._free += slots[self._users[slots] == 0][::-1].tolist()
            return self.capacity - len(self._free)

    def nbytes(self) -> int:
        """In whole steps, since the budget asks the system whenever this changes."""
        return round_up(self.used(), self._step) * self.slot_bytes

    @property
    def most(self) -> int:
        """The slots that the device's largest buffer allows."""
        return self._device.largest_buffer // max((size for _, size in self.layers), default=1)

    def add_layer(self, size: int) -> Buffer:
        self.layers.append((Buffer(self._device, 0), size))
        self.slot_bytes += size
        return self.layers[-1][0]

    def take(self, count: int) -> list["Slot"]:
        if (needed := self.used() + count) > self.capacity:
            with suppress(MemoryError):  # there may yet be room for just what is needed
                self._grow(min(int(_GROWTH * needed) + 4 * self._step, self.most))
            self._grow(needed)
        with self._lock:
            taken = [self._free.pop() for _ in range(count)]
            self._users[taken] = 1
        return [Slot(self, index) for index in taken]

    def share(self, slots: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Each needs one more `release`."""
        with self._lock:
            self._users[slots] += 1
        return slots

    def release(self, slots: NDArray[np.uint32] | list[int]) -> None:
        self._released.append(slots)

    def _grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            with self._device.in_use():
                for buffer, size in self.layers:
                    buffer.grow(capacity * size)
            with self._lock:
                self._free[:0] = reversed(range(self.capacity, capacity))
                self._users = np.pad(self._users, (0, capacity - self.capacity))
                self.capacity = capacity


class Slot:
    """It goes back to its pool with the last reference."""

    def __init__(self, pool: Pool, index: int) -> None:
        self._pool, self.index = pool, index

    def __del__(self) -> None:
        self._pool.release([self.index])


class Pools:
    def __init__(self, device: Device) -> None:
        self.keys = Pool(device, 64)  # a slot has one token's keys and values,
        self.records = Pool(device, 4)  # its inputs to the delta nets,
        self.states = Pool(device, 1)  # or the states of all of those
        self.window = 0  # earlier records that a convolution reads
        self.all = (self.keys, self.records, self.states)
