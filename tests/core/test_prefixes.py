from foretell.core.prefixes import PrefixCache

from fakes import FakeModel


def store(prefixes, tokens, scope=None):
    cache = prefixes.acquire(tokens, scope)
    cache.tokens[:] = tokens
    prefixes.release(tokens, cache)


def holding(limit, *texts):
    prefixes = PrefixCache(FakeModel().new_cache, limit)
    for tokens in texts:
        store(prefixes, tokens)
    return prefixes


def test_the_longest_shared_prefix_is_found_and_stays_for_others():
    prefixes = holding(100, [1, 2, 3, 4], [1, 2, 9], [5])
    assert prefixes.acquire([1, 2, 3, 7]).tokens == [1, 2, 3]
    assert prefixes.acquire([1, 2, 3, 4, 5]).tokens == [1, 2, 3, 4]
    assert prefixes.acquire([8]).tokens == prefixes.acquire([]).tokens == []


def test_the_oldest_go_when_the_limit_is_passed():
    prefixes = holding(5, [1, 1, 1], [2, 2], [3, 3])
    assert [prefixes.acquire([token]).length for token in (1, 2, 3, 4)] == [0, 1, 1, 0]


def test_a_running_cache_serves_its_own_scope_as_far_as_it_has_read():
    prefixes = holding(0)
    prefixes.acquire([1, 2, 3, 4], "ours").tokens += [1, 2]
    assert prefixes.acquire([1, 2, 3], "ours").tokens == [1, 2]
    assert prefixes.acquire([1, 2, 3], "theirs").tokens == []


def test_a_finished_cache_serves_and_is_replaced_by_only_its_own_scope():
    prefixes = holding(100)
    store(prefixes, [1, 2], "ours")
    store(prefixes, [1, 2, 3, 4], "theirs")
    assert [prefixes.shared_length([1, 2, 3], scope) for scope in ("ours", None)] == [2, 0]
    assert prefixes.acquire([1, 2, 3], "ours").tokens == [1, 2]


def test_a_longer_turn_replaces_the_one_that_it_continues():
    assert holding(100, [1, 2], [1, 2, 3]).nbytes == 3


def test_with_no_limit_all_are_kept():
    assert holding(None, [1, 1], [2] * 500).nbytes == 502


def test_a_sequence_too_large_for_the_limit_keeps_its_start():
    assert holding(5, list(range(40))).acquire(list(range(40))).tokens == [0, 1, 2, 3, 4]
