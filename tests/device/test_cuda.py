"""What only the real CuPy and a driver can show."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import counters, driver, interop, nvrtc
from ortgpu_helpers.device.base import source_key
from ortgpu_helpers.fuse.backends import backend_for
from tests import support

SOURCE = 'extern "C" __global__ void put_{0}(int* to) {{ *to = {0}; }}'


@pytest.fixture
def cupy():
    import cupy

    return cupy


@pytest.mark.nvrtc
def test_a_launch_has_its_raw_kernel_even_with_no_gpu(cupy):
    (launch,) = oh.raw.plan_transpose(1 << 32, 1 << 33, (256, 384), (1, 0), 4).launches
    assert type(launch.kernel) is cupy.RawKernel
    assert (launch.kernel.code, launch.kernel.name) == (launch.source, launch.entry)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(256, 384), (259, 301), (7, 5)])
def test_a_launch_s_kernel_does_the_work_and_keeps_subnormals(cupy, shape):
    host = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)  # as floats, all subnormal
    x, out = cupy.asarray(host), cupy.empty(shape[::-1], np.int32)
    for launch in oh.raw.plan_transpose(x.data.ptr, out.data.ptr, shape, None, 4).launches:
        launch.kernel(launch.grid, launch.block, launch.args, shared_mem=launch.shared_bytes)
    support.assert_same(out.get(), host.T)


@pytest.mark.gpu
def test_a_copy_kernel_runs_where_cupy_cannot_write_its_cache(tmp_path):
    (tmp_path / "file").touch()
    code = """
        from ortgpu_helpers import device
        device.get("cuda")
        import cupy
        x = support.whole_numbers((64, 96))
        support.assert_same(oh.transpose(cupy.asarray(x)).get(), x.T)
    """
    done = support.succeeds(code, CUPY_CACHE_DIR=str(tmp_path / "file" / "cache"))
    assert "CUPY_CACHE_DIR" in done.stderr


@pytest.mark.gpu
def test_an_edited_launch_runs_the_edit(cupy):
    x, out = cupy.asarray(np.ones((7, 5), "f4")), cupy.zeros((5, 7), "f4")
    (launch,) = oh.raw.plan_transpose(x.data.ptr, out.data.ptr, (7, 5), None, 4).launches
    replace(launch, source=f'extern "C" __global__ void {launch.entry}() {{}}', args=())()
    assert not out.get().any()
    launch()
    assert out.get().all()


@pytest.mark.gpu
def test_fused_and_stored_kernels_are_raw_kernels_too(cupy, tmp_path, monkeypatch):
    gpu = devices.get("cuda")
    oh.compile_model(support.running_sum(), path := tmp_path / "m.onnx")
    monkeypatch.setattr(gpu, "_kernels", {})
    monkeypatch.setenv("ORTGPU_HELPERS_CACHE", str(tmp_path))
    session = oh.InferenceSession(path, device="cuda")
    support.check_running_sum(session)
    assert session.report().counts["compiles"] == 0
    assert {isinstance(kernel.raw, cupy.RawKernel) for kernel in gpu._kernels.values()} == {True}


@pytest.mark.gpu
def test_stored_code_that_the_driver_refuses_is_compiled_again():
    gpu, source, found = devices.get("cuda"), SOURCE.format(7), np.zeros(1, np.int32)
    gpu.preload({source_key(source, ()): b"\x7fELF" + bytes(60)})
    with pytest.warns(UserWarning, match="compiled again"):
        kernel = gpu.load(source, (), "put_7")
    memory = gpu.allocate(4, 0)
    gpu.launch(kernel, (1,), (1,), [np.uint64(memory.ptr)])
    gpu.download(found, memory.ptr, 0)
    assert found == 7


@pytest.mark.gpu
def test_only_a_miss_in_cupy_s_cache_counts_as_a_compile(monkeypatch):
    gpu, number = devices.get("cuda"), np.random.default_rng().integers(1 << 30)
    with counters.counting() as counts:
        for _ in range(2):
            monkeypatch.setattr(gpu, "_kernels", {})
            gpu.load(SOURCE.format(number), (), f"put_{number}")
    assert counts["compiles"] == 1


@pytest.mark.gpu
def test_working_on_another_gpu_leaves_a_new_thread_with_no_context(cupy, monkeypatch):
    """Going back to GPU 0 by its number would create a context there."""
    gpu, after = devices.get("cuda"), ctypes.c_void_p()
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 1)

    def work():
        gpu.destroy_stream(gpu.create_stream())
        driver.library().cuCtxGetCurrent(ctypes.byref(after))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert not after.value


@pytest.mark.gpu
def test_a_dlpack_producer_is_asked_with_its_gpu_current(cupy):
    array, seen = cupy.zeros(3), ctypes.c_void_p()

    class Producer:
        def __dlpack_device__(self):
            return array.__dlpack_device__()

        def __dlpack__(self, stream):
            driver.library().cuCtxGetCurrent(ctypes.byref(seen))
            return array.__dlpack__(stream=-1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(interop.view, Producer(), devices.get("cuda"), 0).result()
    assert seen.value == driver.primary_context(0)


@pytest.mark.gpu
@pytest.mark.parametrize("figure", [13, 36, "memoryBusWidth", "l2CacheSize"])
def test_a_figure_that_the_driver_leaves_at_0_is_taken_from_the_data_sheet(
    cupy, monkeypatch, figure
):
    """The numbers are the attributes for the two clocks."""
    runtime = cupy.cuda.runtime
    attribute, properties = runtime.deviceGetAttribute, runtime.getDeviceProperties
    monkeypatch.setattr(
        runtime, "deviceGetAttribute", lambda key, index: (key != figure) * attribute(key, index)
    )
    monkeypatch.setattr(runtime, "getDeviceProperties", lambda k: properties(k) | {figure: 0})
    gpu = devices.get("cuda")
    monkeypatch.setattr(gpu, "limits", type(gpu)(0, nvrtc.compile_for).limits)
    card = backend_for(gpu).card
    assert min(card.hertz, card.bandwidth, card.cache_bytes) > 0
    support.check_running_sum(session := oh.InferenceSession(support.running_sum(), device="cuda"))
    assert session.report().nodes[0].path == "fused"
