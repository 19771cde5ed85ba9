"""The shim's cache of plans, called directly: what it finds, and when it frees an entry."""

from ctypes import c_size_t

from ortgpu_helpers.device import plans
from ortgpu_helpers.device.native import function
from ortgpu_helpers.fuse.runtime import Executor
from ortgpu_helpers.fuse.runtime.plan import FIRST_INPUT


def hold(cache, *key):
    """Look a key up as a run does. Return the entry's address, or 0."""
    return function("hold_entry", 3)(cache.address, (c_size_t * len(key))(*key), len(key))


def release(entry):
    Executor(entry=entry, scratch=(c_size_t * FIRST_INPUT)()).end()


def test_keys_that_share_a_bucket_are_told_apart_by_any_word_and_by_length():
    keys = [(2, n, 7) for n in range(300)] + [(2, 7, n << 40) for n in range(1, 300)]
    keys += [(0,) * length for length in range(1, 5)]  # These all have the same hash.
    cache = plans.PlanCache()
    for key in keys:
        cache.add(key, [0], key)
    for key in keys:
        entry = hold(cache, *key)
        assert cache.note(entry) == key
        release(entry)
    assert not hold(cache, 0, 0, 0, 0, 0)


def test_an_evicted_plan_lasts_until_its_run_ends(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 1)
    cache = plans.PlanCache()
    cache.add((1,), [0], "in use")
    in_use = hold(cache, 1)
    cache.add((2,), [0], "second")
    assert not hold(cache, 1)
    release(hold(cache, 2))  # The first plan is no longer the latest, which would also keep it.
    cache.add((3,), [0], "third")
    assert cache.note(in_use) == "in use"
    release(in_use)
    cache.add((4,), [0], "fourth")
    assert "in use" not in cache._notes.values()


def test_the_latest_plan_outlasts_its_eviction_for_the_report(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 1)
    cache = plans.PlanCache()
    cache.add((1,), [0], "ran last")
    release(hold(cache, 1))
    cache.add((2,), [0], "never ran")
    assert cache.latest == "ran last"
