"""Building and loading native code on machines that lack a compiler, or a usable disk."""

import ctypes
import errno
import os
import tempfile

import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device
from ortgpu_helpers.device import DeviceError, compiler, counters, system
from tests.support import check_running_sum, running_sum, succeeds


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORTGPU_HELPERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)


def compiles_for(number):
    """Load a library that returns the number, and count the compiles that this takes."""
    source = f'extern "C" int f() {{ return {number}; }}'
    with counters.counting() as counts:
        assert compiler.library(source, compiler.LIBRARIES).f() == number
    return counts["compiles"]


def refuse(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_cxx_may_hold_a_launcher_and_flags(monkeypatch):
    monkeypatch.setenv("CXX", "env c++ '-DSEVEN=3 + 4'")
    assert compiler.absence() == ""
    assert compiler.library('extern "C" int f() { return SEVEN; }', compiler.LIBRARIES).f() == 7


def test_another_version_of_the_compiler_builds_again(tmp_path, monkeypatch):
    wrapper = tmp_path / "wrapper"
    wrapper.write_text('#!/bin/sh\n[ "$1" = --version ] && exec echo $RELEASE\nexec c++ "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    counts = []
    for release in "12", "12", "13":
        monkeypatch.setenv("RELEASE", release)
        monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tmp_path}")  # as in another process
        counts.append(compiles_for(1))
    assert counts == [1, 0, 1]


def test_cached_kernels_need_no_compiler_and_no_disk(tmp_path, monkeypatch):
    def path_taken():
        monkeypatch.setattr(device.get("cpu"), "_kernels", {})
        session = oh.InferenceSession(running_sum(), device="cpu")
        check_running_sum(session)
        return session.report().nodes[0].path

    assert path_taken() == "fused"
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert path_taken() == "fused"
    with pytest.warns(UserWarning, match="no C.. compiler"), pytest.raises(DeviceError):
        compiles_for(2)


def test_without_a_temporary_folder_it_builds_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.setenv("TMPDIR", tempfile.tempdir)
    with pytest.warns(UserWarning, match="TMPDIR"):
        assert [compiles_for(number) for number in (3, 4, 3)] == [1, 1, 0]


@pytest.mark.parametrize("when", ["opening", "running"])
def test_with_every_disk_full_loops_run_unfused(tmp_path, monkeypatch, when):
    monkeypatch.setattr(device.get("cpu"), "_kernels", {})
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tmp_path}")  # as in a new process
    session = oh.InferenceSession(running_sum(), device="cpu") if when == "running" else None
    monkeypatch.setattr(os, "posix_fallocate", refuse(errno.ENOSPC))
    with pytest.warns(UserWarning, match="No space left.*TMPDIR"):
        session = session or oh.InferenceSession(running_sum(), device="cpu")
        check_running_sum(session)
    (node,) = session.report().nodes
    assert node.path != "fused" and "No space left" in node.reason


@pytest.mark.parametrize("from_memory", [True, False])
def test_a_noexec_temporary_folder_is_not_needed(tmp_path, monkeypatch, from_memory):
    (noexec := tmp_path / "noexec").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(noexec))
    load = ctypes.CDLL

    def unless_noexec(path, *args, **keywords):
        if str(path).startswith(str(noexec)):
            raise OSError("failed to map segment from shared object")
        return load(path, *args, **keywords)

    monkeypatch.setattr(ctypes, "CDLL", unless_noexec)
    if from_memory:
        assert compiles_for(5) == 1
    else:
        monkeypatch.setattr(system, "load_from_memory", refuse(errno.EACCES))
        with pytest.warns(UserWarning, match="failed to map"):
            assert compiles_for(5) == 1


@pytest.mark.nvrtc
def test_cupy_is_imported_where_it_cannot_make_its_cache(tmp_path):
    (tmp_path / "file").touch()
    code = "from ortgpu_helpers.device import nvrtc; nvrtc.version()"
    succeeds(code, CUPY_CACHE_DIR=str(tmp_path / "file" / "cache"))
