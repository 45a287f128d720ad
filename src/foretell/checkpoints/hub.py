"""The Hugging Face hub and its local cache. A cached model never waits long for the hub."""

import glob
import json
import logging
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from foretell.core.cache_folder import CacheFolder
from foretell.core.errors import ForetellError, cause_of, explained

log = logging.getLogger("foretell")

_PATIENCE_SECONDS = 2.0  # for the hub to say whether a cached model is still its latest
_TIMEOUT_SECONDS = 60.0  # for the same answer, where there is no cached copy to fall back on
_SMALL_FILE = re.compile(r"(additional_chat_templates/)?[^/]+\.(json|jinja|txt|model|tiktoken)")
_CONFIGS = ("config.json", "adapter_config.json", "tokenizer_config.json")
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_RATE_LIMITED = "the hub is limiting the rate of requests"

_Value = TypeVar("_Value")
_IS_OFFLINE = ContextVar("is_offline", default=False)


class RefusedModelError(ForetellError):
    """The hub answered, and it lacks the model or keeps it from this user."""


class UnreachableHubError(ForetellError):
    """It gave no usable answer, and so would give none for another model either."""


class _Silent(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


@contextmanager
def offline() -> Iterator[None]:
    """Within it, this thread uses only what the cache has."""
    token = _IS_OFFLINE.set(True)
    try:
        yield
    finally:
        _IS_OFFLINE.reset(token)


def snapshot(name: str, revision: str | None) -> Path:
    """A folder of the cache, named for its commit, with the repository's configs and tokenizer."""
    cached = cached_snapshot(name, revision)
    if cached and _IS_OFFLINE.get():
        return cached
    with _reported(name, name, revision):
        try:
            patience = _PATIENCE_SECONDS if cached and is_loadable(cached) else None
            refreshing = _in_background(lambda: _refresh(name, revision, cached))
            commit, files = refreshing.result(patience)
            if cached and cached.name == commit:
                return cached
            return _download_all(name, revision, files)
        except Exception as error:
            is_gone = _status(error) == HTTPStatus.NOT_FOUND  # so its weights are not asked for
            if cached is None or (is_gone and not any(cached.glob("*.safetensors"))):
                raise
            if _status(error) == HTTPStatus.TOO_MANY_REQUESTS:
                log.warning("Using the cached copy of %s, since %s", name, _RATE_LIMITED)
            return cached


def cached_snapshot(name: str, revision: str | None = None) -> Path | None:
    """Whatever library filled it, and however few of the repository's files it took."""
    found = (huggingface_hub.try_to_load_from_cache(name, f, revision=revision) for f in _CONFIGS)
    with suppress(errors.HFValidationError):  # no repository can have that name
        return next((Path(path).parent for path in found if isinstance(path, str)), None)
    return None


def is_cached(name: str) -> bool:
    path = cached_snapshot(name)
    return path is not None and is_loadable(path)


def has_weights(name: str, revision: str | None = None) -> bool:
    """In the cache."""
    path = cached_snapshot(name, revision)
    return path is not None and any(path.glob("*.safetensors"))


def is_loadable(path: Path) -> bool:
    """Whether a snapshot holds weights and, unless it is an adapter, a tokenizer."""
    others = ("adapter_config.json", *VOCABULARIES)
    return any(path.glob("*.safetensors")) and any((path / file).exists() for file in others)


def download(name: str, file: str, commit: str) -> None:
    """A file that the repository lacks is left for the caller to miss."""
    with _reported(f"{file} of {name}", name, commit), suppress(errors.RemoteEntryNotFoundError):
        huggingface_hub.hf_hub_download(name, file, revision=commit)


def list_files(name: str, revision: str | None, *, patient: bool = True) -> dict[str, int]:
    """With their sizes. Patience is for a download that cannot be done without."""

    def listed() -> dict[str, int]:
        # This fails at once. The tree, which mirrors too give with sizes, would be retried aloud.
        info = huggingface_hub.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
        tree = huggingface_hub.list_repo_tree(name, recursive=True, revision=info.sha)
        return {each.path: each.size for each in tree if isinstance(each, huggingface_hub.RepoFile)}

    with _reported(name, name, revision):
        return _in_background(listed).result(_TIMEOUT_SECONDS if patient else _PATIENCE_SECONDS)


def licence_of(name: str) -> str:
    """As its card says."""
    with _reported(name, name, None):
        card = huggingface_hub.model_info(name, timeout=_PATIENCE_SECONDS).card_data
        return str((card and card.license) or "not stated")


def files_around(cached: Path) -> dict[str, int]:
    """`list_files` for the commit of a cached file, or nothing if the hub does not say. A commit
    never changes, so the hub is asked only once."""
    with suppress(ForetellError, ValueError):
        folder, _, commit, *_ = cached.relative_to(_cache()).parts
        name = _name_of(folder)

        def listed() -> bytes:
            return json.dumps(list_files(name, commit, patient=False)).encode()

        return dict(json.loads(CacheFolder("configs").remembered("files", (name, commit), listed)))
    return {}


def fetch(name: str, file: str, revision: str | None) -> Path:
    with _reported(f"{file} of {name}", name, revision):
        return Path(huggingface_hub.hf_hub_download(name, file, revision=revision))


def cached_repositories() -> "frozenset[huggingface_hub.CachedRepoInfo]":
    try:
        return huggingface_hub.scan_cache_dir(huggingface_hub.constants.HF_HUB_CACHE).repos
    except huggingface_hub.CacheNotFound:
        return frozenset()


def cached_names() -> list[str]:
    """Of the cache's model repositories, without a look inside any."""
    return sorted(_name_of(folder.name) for folder in _cache().glob("models--*"))


def cached_files(name: str, pattern: str, revision: str | None = None) -> list[dict[str, Path]]:
    """Those of each cached commit, by their paths within the repository, the latest first.

    Fetching one file moves `main` on for them all, so with no revision its earlier commits count.
    """
    repository = _cache() / "--".join(["models", *name.split("/")])
    with explained(f"the cached copy of {name} is damaged"):
        files = (path for path in repository.glob("refs/**/*") if path.is_file())
        refs = {f.relative_to(repository / "refs").as_posix(): f.read_text().strip() for f in files}
    wanted = refs.get(revision or "main", revision)
    roots = [
        root
        for root in repository.glob("snapshots/*")
        if root.name == wanted or not (revision or root.name in refs.values())
    ]
    roots.sort(key=lambda root: (root.name != wanted, -root.stat().st_mtime))
    return [
        {path.relative_to(root).as_posix(): path for path in root.rglob(pattern) if path.is_file()}
        for root in roots
    ]


def _cache() -> Path:
    return Path(huggingface_hub.constants.HF_HUB_CACHE)


def _name_of(folder: str) -> str:
    return folder.removeprefix("models--").replace("--", "/")


def _refresh(name: str, revision: str | None, cached: Path | None) -> tuple[str, list[str]]:
    """The latest commit and its small files. If that is the cached one, it gets those it lacks."""
    info = huggingface_hub.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
    files = [
        file.rfilename for file in info.siblings or () if _SMALL_FILE.fullmatch(file.rfilename)
    ]
    if cached and cached.name == info.sha:
        for file in files:
            huggingface_hub.hf_hub_download(name, file, revision=info.sha, tqdm_class=_Silent)
    return str(info.sha), files


def _download_all(name: str, revision: str | None, files: list[str]) -> Path:
    patterns = [glob.escape(file) for file in files]
    return Path(
        huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, tqdm_class=_Silent
        )
    )


def _in_background(call: Callable[[], _Value]) -> Future[_Value]:
    """On a thread that nothing has to wait for: no timeout covers a stalled name lookup."""
    future = Future[_Value]()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _status(error: BaseException | None) -> int | None:
    """Of the hub's answer, which the library may wrap in errors of its own."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code
    return None if error is None else _status(error.__cause__)


@contextmanager
def _reported(what: str, name: str, revision: str | None) -> Iterator[None]:
    unknown = f"{name!r} is neither a folder nor a hub model that you can read"
    if _IS_OFFLINE.get():
        raise UnreachableHubError(f"{what} is not on this machine; `foretell pull` downloads it")
    try:
        yield
    except errors.GatedRepoError:
        advice = "accept its terms on the hub, then run `hf auth login`"
        raise RefusedModelError(f"{name} is gated: {advice}") from None
    except errors.RevisionNotFoundError:
        raise ForetellError(f"{name} has no revision {revision}") from None
    except errors.HFValidationError:
        raise ForetellError(unknown) from None
    except errors.RepositoryNotFoundError:
        raise RefusedModelError(unknown) from None
    except Exception as error:
        match _status(error):
            case HTTPStatus.NOT_FOUND:
                raise RefusedModelError(f"the hub does not have {what}") from None
            case HTTPStatus.FORBIDDEN:
                raise RefusedModelError(f"the hub does not let you read {what}") from None
            case HTTPStatus.UNAUTHORIZED:
                cause = "it does not accept your token; run `hf auth login`"
            case HTTPStatus.TOO_MANY_REQUESTS:
                cause = f"{_RATE_LIMITED}; wait, or run `hf auth login`"
            case None:
                cause = "it is too slow" if isinstance(error, TimeoutError) else cause_of(error)
            case status:
                cause = f"it answers with the HTTP status {status}"
        raise UnreachableHubError(
            f"{what} is not on disk, has no cached copy and cannot be had from the hub: {cause}"
        ) from None
