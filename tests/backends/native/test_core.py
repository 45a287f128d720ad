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


def projection(outputs, inputs, format="f32"):
    matrix = pack(PROCESSOR, np.ones((outputs, inputs), np.float32), format)
    return _core.Projection([_core.Linear(matrix, [], None)])


def norm(size):
    return _core.Norm([1.0] * size, [], 1e-5)


def attention(**changes):
    usual = {
        "heads": 2, "kv_heads": 1, "head_dim": 4, "scale": 0.5, "cap": 0, "window": 0,
        "rope": _core.Rope([1.0, 0.1], 1.0), "query_norm": None, "key_norm": None,
        "value_norm": None, "growth": 0, "growth_period": 1, "shared_layer": None,
        "cache_format": _core.Format.f16,
    }  # fmt: skip
    return _core.Attention(**usual | changes)


def decoder(
    layers=1, width=8, inner=10, side=None, offset=None, processor=PROCESSOR, format="f32", **mixing
):
    def block(outputs, inputs):
        return _core.Block(norm(8), projection(outputs, 8), projection(8, inputs), None, 1)

    feeding = _core.FeedForward(block(inner, 5), _core.Activation.silu, offset)
    mixer = mixing.get("mixer", attention(**{k: v for k, v in mixing.items() if k != "mixer"}))
    layer = _core.Layer(block(8 if "shared_layer" in mixing else 16, 8), mixer, [feeding], 1)
    output = _core.Output(norm(width), projection(9, 8, format), 1, 0)
    return _core.Decoder(processor, side, [layer] * layers, output)


def rows(count, width=8):
    return np.ones((count, width), np.float32)


@pytest.mark.parametrize(
    "settings",
    [
        {"heads": 0}, {"heads": 2**30}, {"kv_heads": 0}, {"kv_heads": 3}, {"head_dim": -4},
        {"head_dim": 6}, {"layers": 0}, {"window": -1}, {"width": 7}, {"processor": None},
        {"mixer": None}, {"inner": 7}, {"inner": 5, "offset": 0}, {"growth_period": 0},
        {"rope": _core.Rope([1.0] * 3, 1.0)}, {"key_norm": norm(8)}, {"shared_layer": 0},
        {"shared_layer": -1}, {"side": _core.SideInput(projection(10, 8), norm(4))},
        {"side": _core.SideInput(projection(10, 8), norm(5)), "inner": 5, "offset": 6},
    ],
)  # fmt: skip
def test_a_model_of_the_wrong_shape(settings):
    with pytest.raises(REFUSED):
        decoder(**settings)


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
        lambda m, c: decoder(layers=2).forward([(c, [-1], 1)], rows(1)),
        lambda m, c: c.keep([0]),
        lambda m, c: c.truncate(1),
        lambda m, c: c.fork(-1),
        lambda m, c: c.reusable(1),
        lambda m, c: c.positions([0]),
        lambda m, c: m.forward([(c, [-1], 1)], rows(1), rows(1)),
        lambda m, c: m.forward([(c, [-1], 1)], rows(1), taps=[2]),
        lambda m, c: m.forward([(c, [-1], 1)], rows(1), taps=[-3]),
        lambda m, c: m.forward([(c, [-1], 1)], rows(1), direct=rows(1)),
        lambda m, c: _core.Projection(
            [_core.Linear(pack(PROCESSOR, rows(1), "f32"), [], None)]
        ).apply(PROCESSOR, rows(1, 7)),
        lambda m, c: _core.Projection([]),
        lambda m, c: _core.Projection([_core.Linear(None, [], None)]),
        lambda m, c: _core.Norm([1.0], [1.0, 1.0], 0),
        lambda m, c: _core.Matrix(PROCESSOR, None, _core.Format.f32, _core.Format.f32),
        lambda m, c: pack(PROCESSOR, rows(0), "f32"),
        lambda m, c: pack(PROCESSOR, rows(1), "f32").unpack(PROCESSOR, [1]),
        lambda m, c: pack(PROCESSOR, rows(1), "int8").unpack(PROCESSOR, [-1]),
        lambda m, c: PROCESSOR.rank([*rows(1, 0)], [_core.Filter(0, 0, 1, 0)], [0], 1),
        lambda m, c: PROCESSOR.rank([*rows(1)], [_core.Filter(0, 0, 1, 0)], [0], 0),
        lambda m, c: PROCESSOR.rank([*rows(1)], [], [0], 1),
        lambda m, c: _core.Processor("portable", 0),
    ],
)
def test_a_bad_call_is_refused_and_leaves_the_cache_usable(call):
    model = decoder()
    cache = model.new_cache()
    with pytest.raises(REFUSED):
        call(model, cache)
    assert model.forward([(cache, [-1], 1)], rows(1))[0].shape == (1, 9)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, -1, 1e38])
def test_odd_numbers_give_tokens_in_range_or_none(odd):
    for values in (np.float32([1, odd, 2] * 20), np.full(60, odd, np.float32)):
        for settings in [(odd, 5, 0.5, 0.1), (1, -3, odd, odd), (1, 0, 0.5, 0), (0, 0, 1, 0)]:
            [(tokens, _)] = PROCESSOR.rank([values], [_core.Filter(*settings)], [1], 99)
            assert set(tokens) <= set(range(60))


def test_threads_that_fight_over_one_cache_leave_it_usable():
    model = decoder(window=3)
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
    assert np.isfinite(model.forward([(cache, [-1], 1)], rows(1))[0]).all()


@pytest.mark.skipif(PROCESSOR.instruction_set != "avx512", reason="only it has a format of its own")
def test_a_matrix_packed_for_another_instruction_set():
    portable = _core.Processor("portable", 1)
    model = decoder(processor=portable, format="compact")
    with pytest.raises(ValueError, match="another instruction set"):
        model.forward([(model.new_cache(), [-1], 1)], rows(1))


def test_an_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.setenv("FORETELL_ISA", "portable")
    assert new_processor().instruction_set == "portable"
    monkeypatch.setenv("FORETELL_ISA", "vax")
    with pytest.raises(ForetellError, match=r"FORETELL_ISA.*portable.*vax"):
        new_processor()
