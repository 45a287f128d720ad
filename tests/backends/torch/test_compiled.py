import random

import pytest
import torch

import foretell
from foretell import DraftModel, ForetellError, Lookup
from foretell.backends.torch.model import TorchModel
from foretell.core.protocols import Step
from foretell.core.tree import Tree

import tiny

pytestmark = pytest.mark.slow

NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, NO_CUDA])]
# Layers of two kinds, so that a pass takes two masks.
KINDS = {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]}
SETTINGS = {"num_hidden_layers": 2, "max_position_embeddings": 1024, "sliding_window": 8, **KINDS}


@pytest.fixture(scope="module", params=DEVICES)
def built(request):
    return tiny.model("qwen2", **SETTINGS).to(request.param)


@pytest.fixture(scope="module")
def loaded(built):
    """A graph break would be an error, since the pass is compiled as one graph."""
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    with foretell.load(built, tokenizer=tiny.tokenizer(), draft=None, compile=True) as llm:
        assert graphs["unique_graphs"] == before + 3
        yield llm


@pytest.fixture
def compiled(loaded):
    with torch.compiler.set_stance("fail_on_recompile"):
        yield loaded


@pytest.fixture(scope="module")
def eager(built):
    with foretell.load(built, tokenizer=tiny.tokenizer(), draft=None) as llm:
        yield llm


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 1}])
@pytest.mark.parametrize("length", [3, 230, 490, 930])  # each grows into the next span, or past all
def test_it_gives_the_eager_tokens_as_the_context_grows(compiled, eager, length, sampling):
    prompt, options = tiny.random_tokens(length), {"max_tokens": 60, "ignore_eos": True, **sampling}
    expected = eager.generate(prompt, **options)
    assert compiled.generate(prompt, **options).tokens == expected.tokens
    drafted = compiled.generate(prompt, draft=["lookup", Lookup(1, 20)], **options)
    assert drafted.tokens == expected.tokens
    assert drafted.stats.drafted


def test_a_batch_takes_turns_in_the_seat(compiled, eager, built, tmp_path):
    prompts = [tiny.random_tokens(count, count) for count in (5, 40, 70)]
    folder = tiny.save(tiny.blurred(built).cpu(), tmp_path)
    draft = DraftModel(folder, gamma=4, backend="native")
    expected = eager.generate_many(prompts, max_tokens=20)
    for result, plain in zip(
        compiled.generate_many(prompts, max_tokens=20, draft=draft), expected, strict=True
    ):
        assert result.tokens == plain.tokens
        tiny.assert_speculated(result)


def test_random_trees_paths_and_forks_give_the_eager_logits(compiled, built):
    chance = random.Random(0)
    models = compiled._model.target.model, TorchModel(built, "tiny")
    pairs = [[model.new_cache() for model in models] for _ in range(2)]
    for _ in range(24):
        caches, parents = chance.choice(pairs), []
        for count in chance.choices([1, 5, 30, 70], k=2):  # the second grows on pending nodes
            new = range(len(parents), len(parents) + count)
            parents += [max(-1, node - chance.choice([1, 1, 1, 2, 3])) for node in new]
            tree = Tree(tuple(chance.choices(range(256), k=count)), tuple(parents[-count:]))
            scored = chance.randint(0, count)
            own, wanted = (
                model.forward([Step(cache, tree, scored)])[0].values
                for model, cache in zip(models, caches, strict=True)
            )
            torch.testing.assert_close(own, wanted, atol=2e-4, rtol=0)
        path = [chance.randrange(len(parents))]
        while parents[path[0]] >= 0:
            path.insert(0, parents[path[0]])
        for cache in caches:
            cache.keep(path)
        if chance.random() < 0.2:
            pairs.append([cache.fork(cache.length - 1) for cache in caches])


def test_what_cannot_be_compiled_is_refused(target):
    with pytest.raises(ForetellError, match="4-D attention mask"):
        foretell.load(tiny.model("bloom"), tokenizer=tiny.tokenizer(), compile=True)
    with pytest.raises(ForetellError, match="for the torch back end"):
        foretell.load(target, backend="native", compile=True)
