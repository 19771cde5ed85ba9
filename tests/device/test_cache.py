"""The disk cache: who builds an entry, who may write it, and its size. Threads act as processes."""

import errno
import fcntl
import logging
import os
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
    monkeypatch.setattr(cache, "_MAX_WAIT", 0.1)
    assert cache.cached("key", lambda: cache.cached("key", lambda: b"built")) == b"built"


def test_a_file_system_with_no_locks_still_caches(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert [counted("key", lambda: b"built")[1] for _ in range(2)] == [1, 0]


@pytest.fixture
def default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("ORTGPU_HELPERS_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ortgpu_helpers"


@pytest.mark.parametrize("exists", [False, True])
def test_the_cache_is_private_whatever_the_umask(default_folder, exists):
    if exists:
        default_folder.mkdir(0o755)
    umask = os.umask(0)
    try:
        cache.cached("key", lambda: b"built")
    finally:
        os.umask(umask)
    modes = [path.stat().st_mode & 0o777 for path in (default_folder, *default_folder.iterdir())]
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize("flaw", ["everyone", "group", "owner"])
def test_a_folder_that_others_can_write_is_used_only_if_named(default_folder, monkeypatch, flaw):
    cache.cached("key", lambda: b"old")
    if flaw == "owner":
        if os.geteuid() == 0:  # The administrator's files are always trusted.
            os.chown(default_folder, 12345, -1)
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
    else:
        default_folder.chmod(0o777 if flaw == "everyone" else 0o770)
    with pytest.warns(UserWarning, match="other users can write"):
        assert cache.cached("key", lambda: b"new") == b"new"
    monkeypatch.setenv("ORTGPU_HELPERS_CACHE", str(default_folder))
    assert cache.cached("key", lambda: b"newer") == b"old"


def test_an_entry_that_others_can_write_is_not_loaded(default_folder):
    cache.cached("key", lambda: b"old")
    next(default_folder.iterdir()).chmod(0o666)
    assert cache.cached("key", lambda: b"new") == b"new"


def test_the_entries_used_longest_ago_make_way(monkeypatch):
    monkeypatch.setenv("ORTGPU_HELPERS_CACHE_MIB", "1")

    def compiles(key):
        return counted(key, lambda: bytes(300_000))[1]

    for age, key in enumerate("abc"):
        compiles(key)
        os.utime(max(cache.folder().iterdir(), key=os.path.getmtime), (age, age))
    (notes := cache.folder() / "notes.txt").write_bytes(bytes(2 << 20))
    os.utime(notes, (0, 0))
    assert [compiles(key) for key in "adacd"] == [0, 1, 0, 0, 0]
    assert compiles("b") == 1 and notes.exists()


def test_each_compile_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, "ortgpu_helpers"):
        for _ in range(2):
            cache.cached("key", lambda: b"built", "a test's kernel")
    assert [record.levelname for record in caplog.records] == ["DEBUG", "INFO", "DEBUG"]
    assert all("a test's kernel" in message for message in caplog.messages)
