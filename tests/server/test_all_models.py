"""One server for every model on the machine."""

import json
import math
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import openai
import pytest
from server.test_guards import fetch, send, wait_until

import foretell
from foretell.runtime import library
from foretell.runtime.catalog import cached_models
from foretell.runtime.engine import Engine
from foretell.runtime.library import Library
from foretell.runtime.loaded import LoadedModel
from foretell.runtime.siblings import Candidate
from foretell.runtime.sources import Source
from foretell.server import offers
from foretell.server.offers import AllModels
from foretell.settings.spec import EngineConfig, ModelSpec

import hubs
import tiny

NAMES = [f"someone/{name}" for name in ("alpha", "beta", "gamma")]
SIZE = 10_000_000  # that each is said to have
ASK = {"prompt": tiny.TEXT, "max_tokens": 12}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = [tiny.save(tiny.model(seed=n), tmp_path_factory.mktemp("model")) for n in range(3)]
    texts = []
    for folder in folders:
        with foretell.load(folder, draft=None) as llm:
            texts.append(llm.generate(tiny.TEXT, max_tokens=12).text)
    assert len(set(texts)) == 3
    return SimpleNamespace(folders=folders, texts=dict(zip(NAMES, texts, strict=True)))


@pytest.fixture
def serve(saved, start, tmp_path, monkeypatch):
    hubs.use_own_stores(tmp_path, monkeypatch)
    places = {
        n: hubs.store(n, *Path(f).iterdir()) for n, f in zip(NAMES, saved.folders, strict=True)
    }
    loads, load = [], Engine.load
    monkeypatch.setattr(
        Engine, "load", lambda own, spec: (loads.append(spec.model), load(own, spec))[1]
    )
    monkeypatch.setattr(library, "own_memory", lambda: 0)
    monkeypatch.setattr(library, "gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.setattr(offers, "_LISTING_SECONDS", 0)
    stack = ExitStack()

    def begin(models=2.5, keep_alive=math.inf):
        own = Library(ModelSpec(device="cpu"), EngineConfig(), int(models * SIZE), keep_alive)
        stack.enter_context(closing(own))
        found = AllModels(own, lambda: [replace(m, bytes=SIZE) for m in cached_models()], NAMES[0])
        server = start(loaded=found)
        server.loads, server.places, server.library = loads, places, own
        server.ask = lambda name: (
            server.client.completions.create(model=name, **ASK).choices[0].text
        )
        server.loaded = lambda: [each.id for each in server.client.models.list() if each.loaded]
        return server

    with stack:
        yield begin


@pytest.fixture
def gate(monkeypatch):
    """Holds up a method until it is opened."""
    opened, reached = threading.Event(), threading.Event()

    def before(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: (reached.set(), opened.wait(30), method(*a))[2])
        return SimpleNamespace(open=opened.set, reach=lambda: wait_until(reached.is_set))

    yield before
    opened.set()


def test_models_load_on_demand_and_the_least_recently_used_makes_room(serve, saved):
    server, (alpha, beta, gamma) = serve(), NAMES
    assert [(m.id, m.loaded, m.max_model_len) for m in server.client.models.list()] == [
        (name, False, 512) for name in NAMES
    ]
    for name in (alpha, beta, alpha, gamma):
        assert server.ask(name) == saved.texts[name]
    assert (server.loads, server.loaded()) == (NAMES, [alpha, gamma])
    assert json.loads(fetch(server.url, ASK)[1])["model"] == alpha


def test_mixed_requests_all_have_their_solo_texts_and_two_models_at_most_are_held(
    serve, saved, monkeypatch
):
    server, alive, peaks, make = serve(), weakref.WeakSet(), [], LoadedModel.__init__

    def counted(model, *rest):
        make(model, *rest)
        alive.add(model.queue)
        peaks.append(sum(not queue.closed for queue in alive))

    monkeypatch.setattr(LoadedModel, "__init__", counted)
    names = [NAMES[n * n // 3 % 3] for n in range(45)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(server.ask, names)) == [saved.texts[name] for name in names]
    assert (max(peaks), len(peaks) > 3) == (2, True)


def test_an_idle_model_is_freed_after_its_time_but_never_while_it_has_a_request(serve):
    server = serve(keep_alive=0)
    with server.library.hold(NAMES[1], SIZE) as loading:
        weights = weakref.ref(loading.result().target.model.weights)
        del loading
        server.ask(NAMES[2])
        wait_until(lambda: server.loaded() == [NAMES[1]])
        server.ask(NAMES[1])
    wait_until(lambda: weights() is None)
    assert not server.loaded()


def test_a_busy_model_finishes_before_it_makes_room(serve, saved):
    server = serve(models=1.5)
    with ThreadPoolExecutor() as pool:
        with server.library.hold(NAMES[0], SIZE) as loading:
            model = loading.result()
            waiting = pool.submit(server.ask, NAMES[1])
            wait_until(lambda: not server.loaded())
            assert model.generate(tiny.TEXT, {"max_tokens": 12}).text == saved.texts[NAMES[0]]
            assert server.loads == NAMES[:1]
        assert waiting.result() == saved.texts[NAMES[1]]


def test_an_idle_model_gives_way_to_another_ones_keys_and_values(serve):
    server = serve()
    server.ask(NAMES[0]), server.ask(NAMES[1])
    server.library.engine.budget.ceiling = 100_000
    server.client.completions.create(model=NAMES[1], prompt="a" * 400, max_tokens=1)
    assert server.loaded() == [NAMES[1]]


def test_a_model_loads_once_for_two_requests_though_one_leaves(serve, saved, gate):
    server = serve()
    loading = gate(Engine, "load")
    with ThreadPoolExecutor() as pool:
        with closing(send(server.url, ASK | {"model": NAMES[1]})):
            loading.reach()
            staying = pool.submit(server.ask, NAMES[1])
            wait_until(lambda: server.library.find(NAMES[1]).users == 2)
            assert server.client.models.retrieve(NAMES[1]).loading == 0
        wait_until(lambda: server.library.find(NAMES[1]).users == 1)
        loading.open()
        assert (staying.result(), server.loads) == (saved.texts[NAMES[1]], [NAMES[1]])


def test_a_model_that_is_asked_for_while_it_is_unloaded_answers(serve, saved, gate):
    server = serve(keep_alive=0)
    closing_one = gate(LoadedModel, "close")
    server.ask(NAMES[0])
    closing_one.reach()
    assert server.ask(NAMES[0]) == saved.texts[NAMES[0]]
    closing_one.open()


def test_a_model_whose_files_go_or_break_fails_alone(serve, saved):
    server = serve()
    server.ask(NAMES[0])
    shutil.rmtree(server.places[NAMES[0]].parents[1])
    (server.places[NAMES[1]] / "model.safetensors").resolve().write_bytes(b"broken")
    with pytest.raises((openai.InternalServerError, openai.NotFoundError)):
        server.ask(NAMES[1])
    assert [server.ask(NAMES[n]) for n in (0, 2)] == [saved.texts[NAMES[n]] for n in (0, 2)]


def test_a_model_that_fails_to_load_is_tried_again(serve, saved, monkeypatch):
    server = serve()
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "load", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="could not be loaded"):
            server.ask(NAMES[0])
    assert server.ask(NAMES[0]) == saved.texts[NAMES[0]]


def test_a_model_larger_than_the_budget_is_refused_with_both_sizes(serve):
    with pytest.raises(openai.InternalServerError, match="--memory leaves"):
        serve(models=0.5).ask(NAMES[0])


def test_no_request_reaches_a_path_or_the_hub(serve, saved, monkeypatch):
    calls = []
    for function in ("model_info", "hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, function, lambda *a, **k: calls.append(a))
    monkeypatch.setattr(Source, "draft_candidates", lambda _: [Candidate("someone/absent", 1e5)])
    server = serve()
    for name in (saved.folders[0], str(server.places[NAMES[0]]), "../x", tiny.SMOL, "a" * 10**6):
        with pytest.raises(openai.NotFoundError):
            server.ask(name)
    with pytest.raises(openai.NotFoundError, match="the nearest are someone/gamma"):
        server.ask("gama")
    assert (server.ask(NAMES[0]), calls) == (saved.texts[NAMES[0]], [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--all", "--adapter", "a"], "--adapter is for one model"),
        (["--all", "--draft", "self"], "a draft model is for one model"),
        (["--all", "--keep-alive", "soon"], "--keep-alive"),
        (["--all"], "foretell pull"),
        (["--keep-alive", "5m"], "need --all"),
    ],
)
def test_flags_that_cannot_go_together_are_refused(flags, message, command, tmp_path, monkeypatch):
    hubs.use_own_stores(tmp_path, monkeypatch)
    ran = command("serve", "--port", 0, *flags)
    assert (ran.status, message in ran.err) == (1, True)
