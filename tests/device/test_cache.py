"""Of those who want a kernel at once, one builds it. Threads stand in for processes."""

import errno
import fcntl
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ortgpu_helpers.device import cache, counters


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTGPU_HELPERS_CACHE", str(tmp_path / "new"))


def counted(key, build):
    with counters.counting() as counts:
        return cache.cached(key, build), counts["compiles"]


def overlapping(monkeypatch, first):
    """A second caller, which comes while the first is building, and the first."""
    building, waiting, flock = threading.Event(), threading.Event(), fcntl.flock

    def watched(*args):
        try:
            flock(*args)
        except BlockingIOError:
            waiting.set()
            raise

    def slow():
        building.set()
        waiting.wait(5)
        return first()

    monkeypatch.setattr(fcntl, "flock", watched)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(counted, "key", slow)
        assert building.wait(5)
        return counted("key", lambda: b"second"), early


def test_the_second_waits_for_the_first(monkeypatch):
    late, early = overlapping(monkeypatch, lambda: b"first")
    assert (early.result(), late) == ((b"first", 1), (b"first", 0))
    assert len(list(cache.folder().iterdir())) == 1


def test_the_second_builds_if_the_first_fails(monkeypatch):
    late, early = overlapping(monkeypatch, lambda: 1 / 0)
    assert late == (b"second", 1)
    assert isinstance(early.exception(), ZeroDivisionError)


def test_another_kernel_does_not_wait(monkeypatch):
    monkeypatch.setattr(cache.time, "sleep", lambda _: pytest.fail("it waited"))
    assert cache.cached("outer", lambda: cache.cached("inner", lambda: b"built")) == b"built"


def test_a_builder_that_is_stuck_is_not_waited_for_without_end(monkeypatch):
    monkeypatch.setattr(cache, "_PATIENCE", 0.1)
    assert cache.cached("key", lambda: cache.cached("key", lambda: b"built")) == b"built"


def test_a_file_system_with_no_locks_still_caches(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert [counted("key", lambda: b"built")[1] for _ in range(2)] == [1, 0]
