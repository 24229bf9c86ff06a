"""The runtime around the kernels: graphs, streams, device arrays, and every way to fail."""

import gc
import pickle
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netkiln
from netkiln.targets.cuda import arrays
from tests.onnx_models import assert_close, normal, one_operator, run_onnxruntime
from tests.targets.cuda import cases

MODEL = cases.residual_network("batch")
FEED = {"x": normal(2, 3, 10, 10)}
EXPECTED = run_onnxruntime(MODEL, FEED)


class Foreign:
    """Another library's array on the GPU: `view` of a copy of `values` in emulated memory."""

    def __init__(self, emulation, values, view=lambda x: x):
        address = arrays.ctypes.c_void_p()
        emulation.cudaMalloc(arrays.ctypes.byref(address), arrays.ctypes.c_size_t(values.nbytes))
        memory = (arrays.ctypes.c_char * values.nbytes).from_address(address.value)
        whole = np.frombuffer(memory, values.dtype).reshape(values.shape)
        whole[...] = values
        self.array, self.streams = view(whole), []

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        self.streams.append(stream)
        return self.array.__dlpack__()


def test_repeated_calls_are_one_graph_launch(gpu):
    program = netkiln.compile(MODEL, "cuda")
    for _ in range(2):
        program.run(FEED)
    launches, graphs = gpu.launches, gpu.graph_launches
    other = {"x": normal(2, 3, 10, 10, seed=1)}
    assert_close(program.run(other), run_onnxruntime(MODEL, other))
    assert (gpu.launches, gpu.graph_launches) == (launches, graphs + 1)


@pytest.mark.parametrize("generation", [8, 9])
def test_a_graph_s_kernels_overlap_only_if_they_were_built_to_wait(gpu, generation):
    program, before = netkiln.compile(MODEL, "cuda"), gpu.overlaps
    gpu.generation = generation
    for _ in range(2):
        assert_close(program.run(FEED), EXPECTED)
    assert (gpu.overlaps > before) == (generation == 9)


def test_device_arrays_pass_without_a_copy_on_the_callers_stream(gpu, emulation):
    program, x = netkiln.compile(MODEL, "cuda"), Foreign(emulation, FEED["x"])
    program.run(FEED)
    copies, waits = gpu.copies, gpu.waits
    y = program.run({"x": x}, stream=0x1230)["y"]
    assert (gpu.copies, gpu.waits, gpu.last_stream, x.streams) == (copies, waits, 0x1230, [0x1230])
    assert_close(np.asarray(y), EXPECTED["y"])
    program(x)
    assert (gpu.last_stream, gpu.waits) == (1, waits + 2)


def test_an_output_lives_as_long_as_its_dlpack_capsule(gpu, emulation):
    program, x = netkiln.compile(MODEL, "cuda"), Foreign(emulation, FEED["x"])
    y = program(x)
    assert y.__dlpack_device__() == (2, 0)
    capsule, address = y.__dlpack__(stream=0x1230), y.address
    del y

    class OnHost:
        def __dlpack__(self, **options):
            tensor = arrays._contents(self.capsule, b"dltensor")[0]
            assert tensor.device_type == 2
            tensor.device_type = 1
            return self.capsule

    holder = OnHost()
    holder.capsule = capsule
    taken = np.from_dlpack(holder)
    del capsule, holder
    other = program(x)
    assert_close(taken, EXPECTED["y"])
    assert other.address != address
    del taken
    waits = gpu.waits
    assert program(x).address == address
    assert gpu.waits == waits + 2  # Once for the other stream, which may still be reading.


def test_an_output_outlives_its_stream(gpu, emulation):
    program, x = netkiln.compile(MODEL, "cuda"), Foreign(emulation, FEED["x"])
    y = program.run({"x": x}, stream=0x1230)["y"]
    gpu.dead_stream = 0x1230
    y.__dlpack__(stream=0x4560)
    assert_close(np.asarray(y), EXPECTED["y"])
    del y
    assert_close(np.asarray(program(x)), EXPECTED["y"])


def test_a_loop_over_device_arrays_neither_allocates_nor_waits(gpu, emulation):
    program, feed = netkiln.compile(MODEL, "cuda"), {"x": Foreign(emulation, FEED["x"])}
    for _ in range(4):
        y = program.run(feed, stream=0)["y"]
    before = gpu.allocated, gpu.launches, gpu.waits
    for _ in range(2):
        y = program.run(feed, stream=0)["y"]
    assert (gpu.allocated, gpu.launches, gpu.waits) == before
    assert_close(np.asarray(y), EXPECTED["y"])


def test_a_misaligned_device_array_is_still_read(gpu, emulation):
    shifted = np.concatenate([[0], FEED["x"].ravel()], dtype=np.float32)
    x = Foreign(emulation, shifted, lambda x: x[1:].reshape(FEED["x"].shape))
    assert_close(np.asarray(netkiln.compile(MODEL, "cuda")(x)), EXPECTED["y"])


@pytest.mark.parametrize(
    ("values", "view", "cause"),
    [
        (FEED["x"].astype(np.float16), lambda x: x, "is float16, but the model takes float32"),
        (FEED["x"], lambda x: x.swapaxes(2, 3), "must be contiguous"),
        (FEED["x"], lambda x: x[0], r"has shape \[3, 10, 10\]"),
    ],
)
def test_an_unfit_device_array_is_refused(gpu, emulation, values, view, cause):
    with pytest.raises(netkiln.Error, match=f"input 'x' .*{cause}"):
        netkiln.compile(MODEL, "cuda")(Foreign(emulation, values, view))


def test_threads_share_a_program_and_its_memory_goes_with_it(gpu, emulation):
    gc.collect()
    x = Foreign(emulation, FEED["x"])
    before = gpu.allocated, gpu.handles
    program = netkiln.compile(MODEL, "cuda")
    feeds = [{"x": normal(1 + i % 3, 3, 10, 10, seed=i)} for i in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for feed, outputs in zip(feeds, pool.map(program.run, feeds), strict=True):
            assert_close(outputs, run_onnxruntime(MODEL, feed))
    program(x)
    assert gpu.allocated > before[0]
    del program
    gc.collect()
    assert (gpu.allocated, gpu.handles) == before


def test_a_build_is_saved_loaded_profiled_and_checked_from_c(gpu, tmp_path):
    program = netkiln.compile(MODEL, "cuda")
    program.save(tmp_path / "build")
    for again in (netkiln.load(tmp_path / "build"), pickle.loads(pickle.dumps(program))):
        assert_close(again.run_many({"x": FEED["x"][:, None]})["y"][:, 0], EXPECTED["y"])
    assert program.profile(FEED) == [1e-3] * len(program.report["layers"])
    done = subprocess.run(["make", "-C", tmp_path / "build", "check"], capture_output=True)
    assert done.returncode == 0 and b"ok y" in done.stdout, done


def test_an_index_out_of_range_is_named_and_forgotten(gpu):
    model = cases.lookup()
    program, good = netkiln.compile(model, "cuda"), {"i": np.array([6, -7, 0])}
    for _ in range(3):
        with pytest.raises(netkiln.Error, match=r"Gather.*out of range"):
            program(np.array([1, 7, 2]))
        assert_close(program.run(good), run_onnxruntime(model, good))


def test_compiling_and_saving_need_no_nvcc_but_running_does(monkeypatch, tmp_path):
    monkeypatch.setenv("NVCC", str(tmp_path / "nvcc"))
    program = netkiln.compile(MODEL, "cuda")
    program.save(tmp_path / "build")
    with pytest.raises(netkiln.Error, match=r"cannot find the program .*nvcc.*CUDA toolkit"):
        program.run(FEED)


@pytest.mark.parametrize(
    ("switch", "value", "message"),
    [
        ("has_driver", 0, "cannot find an NVIDIA GPU .*driver version is insufficient"),
        ("generation", 6, "needs a GPU from sm_75 on, but found sm_60"),
        ("capacity", 1000, r"too little memory: allocating \d+ bytes for the weights"),
        ("kernels_fault", 1, "running the kernels: an illegal memory access"),
    ],
)
def test_a_failure_of_the_gpu_is_explained(gpu, switch, value, message):
    program, sound = netkiln.compile(MODEL, "cuda"), getattr(gpu, switch)
    setattr(gpu, switch, value)
    with pytest.raises(netkiln.Error, match=message):
        program.run(FEED)
    setattr(gpu, switch, sound)
    assert_close(program.run(FEED), EXPECTED)


def test_every_cuda_call_is_checked(gpu, request):
    """Fails the first call of two runs, then the second, and so on until none is left to fail."""
    gc.collect()
    gc.freeze()  # Each collection below then looks only at what the loop made.
    request.addfinalizer(gc.unfreeze)
    messages = []
    for number in range(1, 200):
        program = netkiln.compile(MODEL, "cuda")
        gc.collect()
        gpu.calls_until_failure = number
        try:
            program.run(FEED), program.run(FEED)
        except netkiln.Error as error:
            messages.append(str(error))
        else:
            break
        assert_close(program.run(FEED), EXPECTED)
    assert gpu.calls_until_failure == 1
    assert all("unknown error" in message for message in messages)
    assert any("launching" in message and "Conv" in message for message in messages)
    assert any("cudaGraphLaunch" in message for message in messages)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "sm_60"}, "sm_75 or later"),
        ({"arch": "$(id)"}, "arch"),
        ({"precision": "f8"}, "tf32"),
    ],
)
def test_an_impossible_option_is_refused(options, message):
    with pytest.raises(netkiln.Error, match=message):
        netkiln.compile(MODEL, "cuda", **options)


def test_a_tensor_past_the_limit_is_refused():
    with pytest.raises(netkiln.Error, match="more than 2,000,000,000 elements"):
        netkiln.compile(one_operator("Not", (np.bool_, (1 << 16, 1 << 15))), "cuda")
