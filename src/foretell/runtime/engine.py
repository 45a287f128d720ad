"""The engine: one pool of threads, one budget and one scheduler, for any number of models."""

import threading
from contextvars import copy_context
from typing import Self

from foretell.backends.native.block_head import NativeBlockHead
from foretell.backends.native.model import NativeModel
from foretell.core import checks
from foretell.core.background import beside_passes
from foretell.core.budget import DEFAULT_SHARE, Budget
from foretell.core.cache_folder import CacheFolder
from foretell.core.disk_prefixes import DiskPrefixes
from foretell.core.protocols import Model
from foretell.engine.scheduler import Scheduler
from foretell.runtime.building import Target, ThreadPool
from foretell.runtime.loaded import LoadedModel
from foretell.settings.spec import EngineConfig, ModelSpec


class Engine:
    """It need not be kept or closed: its threads end once none of its models is in use."""

    def __init__(self, config: EngineConfig | None = None) -> None:
        self.config = config or EngineConfig()
        self.pool = pool = ThreadPool(self.config.threads)
        self.budget = Budget()
        self.scheduler = Scheduler(self.config.max_batch, lambda: pool.release_helpers())
        self._loading = threading.Lock()  # so that each load sees what memory the last one left

    def load(self, spec: ModelSpec) -> LoadedModel:
        """The other models go on answering meanwhile."""
        with self._loading:
            context = copy_context()
            context.run(beside_passes.set, len(self.scheduler) > 0)
            return context.run(lambda: self.add(Target.load(spec, self.pool)))

    def add(self, target: Target) -> LoadedModel:
        """Takes in a model that is built already, and loads the drafts of its spec."""
        model = LoadedModel(self, target)
        free = self.budget.used + target.model.free_memory()
        memory = self.config.cache_memory or 1 + DEFAULT_SHARE * free
        self.budget.limit = checks.size("cache_memory", memory)
        return model

    def disk_for(self, model: Model, name: str) -> DiskPrefixes | None:
        """The torch back end has none, since its bits may depend on how a cache was filled."""
        config = self.config
        if not isinstance(model, NativeModel | NativeBlockHead):
            return None
        if not (config.disk_cache and config.across_requests):
            return None
        limit, keeps_all = checks.size("", config.disk_cache_size), config.disk_cache == "all"
        disk = DiskPrefixes(CacheFolder(), name, model.identity, limit, keeps_all=keeps_all)
        self.budget.add(model, disk)
        return disk

    def close(self) -> None:
        self.scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
