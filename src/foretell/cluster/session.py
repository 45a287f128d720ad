"""Joining a cluster that is already running."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from foretell.core.errors import ForetellError, explained


@dataclass(frozen=True)
class Cluster:
    address: str
    replicas: int
    cpus: int  # for each replica
    gpus: int

    @contextmanager
    def joined(self) -> Iterator[None]:
        try:
            import ray
        except ImportError:
            raise ForetellError('Ray is an extra: pip install "foretell[ray]"') from None
        with explained(f"cannot join the Ray cluster at {self.address}"):
            ray.init(self.address, logging_level=logging.WARNING, log_to_driver=False)
        try:
            held = ray.cluster_resources()
            for kind, each in (("CPU", self.cpus), ("GPU", self.gpus)):
                if each * self.replicas > held.get(kind, 0):
                    raise ForetellError(
                        f"{self.replicas} replicas need {each} {kind}s each, and the cluster has "
                        f"{held.get(kind, 0):.0f}; lower --replicas or --threads"
                    )
            yield
        finally:
            ray.shutdown()
