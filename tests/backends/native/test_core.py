"""Nothing that Python passes in may crash the extension."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from foretell.backends.native import _core
from foretell.backends.native.model import new_processor
from foretell.backends.native.weights import pack
from foretell.core.errors import ForetellError

PROCESSOR = new_processor(2)
REFUSED = (ValueError, TypeError)


def linear(outputs, inputs, format="f32"):
    return _core.Linear(pack(PROCESSOR, [np.ones((outputs, inputs), np.float32)], format), [], [])


def transformer(
    heads=2, kv_heads=1, dim=4, layers=1, window=0, norm=8, processor=PROCESSOR, format="f32"
):
    ones = [1.0] * 8
    parts = linear(16, 8), [], [], window, linear(8, 8), ones, linear(10, 8), linear(8, 5)
    shape = _core.Shape(heads, kv_heads, dim, 1e-5, [1.0, 0.1], 1.0, False)
    stack = [_core.Layer(ones, *parts)] * layers
    return _core.Transformer(processor, shape, stack, [1.0] * norm, linear(9, 8, format))


def rows(count, width=8):
    return np.ones((count, width), np.float32)


@pytest.mark.parametrize(
    "settings",
    [
        {"heads": 0}, {"heads": 2**30}, {"kv_heads": 0}, {"kv_heads": 3}, {"dim": -4}, {"dim": 6},
        {"layers": 0}, {"window": -1}, {"norm": 7}, {"processor": None},
    ],
)  # fmt: skip
def test_a_model_of_the_wrong_shape(settings):
    with pytest.raises(REFUSED):
        transformer(**settings)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, c: m.forward([(c, [0], 1)], rows(1)),
        lambda m, c: m.forward([(c, [-2], 1)], rows(1)),
        lambda m, c: m.forward([(c, [-1], 2)], rows(1)),
        lambda m, c: m.forward([(c, [-1], -1)], rows(1)),
        lambda m, c: m.forward([(c, [-1], 1)], rows(2)),
        lambda m, c: m.forward([(c, [-1], 1)], rows(1, 7)),
        lambda m, c: m.forward([(c, [-1], 1)] * 2, rows(2)),
        lambda m, c: m.forward([(None, [-1], 1)], rows(1)),
        lambda m, c: m.forward([], rows(0)),
        lambda m, c: transformer(layers=2).forward([(c, [-1], 1)], rows(1)),
        lambda m, c: c.keep([0]),
        lambda m, c: c.truncate(1),
        lambda m, c: c.fork(-1),
        lambda m, c: _core.Linear(None, [], []),
        lambda m, c: _core.Matrix(PROCESSOR, [], _core.Format.f32, _core.Format.f32),
        lambda m, c: _core.Matrix(PROCESSOR, [None], _core.Format.f32, _core.Format.f32),
        lambda m, c: pack(PROCESSOR, [rows(1), rows(1, 9)], "f32"),
        lambda m, c: PROCESSOR.rank(rows(1, 0)[0], _core.Filter(0, 0, 1, 0), 0, 1),
        lambda m, c: PROCESSOR.rank(rows(1)[0], _core.Filter(0, 0, 1, 0), 0, 0),
        lambda m, c: _core.Processor("portable", 0),
    ],
)
def test_a_bad_call_is_refused_and_leaves_the_cache_usable(call):
    model = transformer()
    cache = model.new_cache()
    with pytest.raises(REFUSED):
        call(model, cache)
    assert model.forward([(cache, [-1], 1)], rows(1)).shape == (1, 9)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, -1, 1e38])
def test_odd_numbers_give_tokens_in_range_or_none(odd):
    for values in (np.float32([1, odd, 2] * 20), np.full(60, odd, np.float32)):
        for settings in [(odd, 5, 0.5, 0.1), (1, -3, odd, odd), (1, 0, 0.5, 0), (0, 0, 1, 0)]:
            tokens, _ = PROCESSOR.rank(values, _core.Filter(*settings), 1, 99)
            assert set(tokens) <= set(range(60))


def test_threads_that_fight_over_one_cache_leave_it_usable():
    model = transformer(window=3)
    cache = model.new_cache()

    def meddle(seed):
        random = np.random.default_rng(seed)
        for count in random.integers(1, 90, 300):
            with suppress(ValueError):
                model.forward([(cache, list(range(-1, count - 1)), 1)], rows(count))
                cache.keep(range(count // 2))
                cache.fork(count // 3)
                cache.truncate(count // 4)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(meddle, range(4)))
    cache.truncate(0)
    assert np.isfinite(model.forward([(cache, [-1], 1)], rows(1))).all()


@pytest.mark.skipif(PROCESSOR.instruction_set != "avx512", reason="only it has a format of its own")
def test_a_matrix_packed_for_another_instruction_set():
    portable = _core.Processor("portable", 1)
    model = transformer(processor=portable, format="bf16")
    with pytest.raises(ValueError, match="another instruction set"):
        model.forward([(model.new_cache(), [-1], 1)], rows(1))


def test_an_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.setenv("FORETELL_ISA", "portable")
    assert new_processor().instruction_set == "portable"
    monkeypatch.setenv("FORETELL_ISA", "vax")
    with pytest.raises(ForetellError, match=r"FORETELL_ISA.*portable.*vax"):
        new_processor()
