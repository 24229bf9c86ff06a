"""What only a real GPU shows: work that is still under way when a call returns."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netkiln
from tests.onnx_models import assert_close, normal, run_onnxruntime
from tests.targets.cuda import cases

pytestmark = pytest.mark.gpu
MODEL = cases.residual_network("batch")
#: Long enough, in a GPU's cycles, for the host to have queued all that follows.
DELAY = 20_000_000


@pytest.fixture(scope="module")
def program():
    return netkiln.compile(MODEL, "cuda")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return module


def sample(seed, batch=5):
    x = normal(batch, 3, 10, 10, seed=seed)
    return x, run_onnxruntime(MODEL, {"x": x})["y"]


@pytest.mark.parametrize("named", ["none", "the writer's", "another"])
def test_a_call_waits_for_its_input_and_a_reader_for_its_output(program, torch, named):
    writer, other, reader = (torch.cuda.Stream() for _ in range(3))
    stream = {"the writer's": writer.cuda_stream, "another": other.cuda_stream}.get(named)
    given = torch.zeros(5, 3, 10, 10, device="cuda")
    for x, expected in map(sample, range(5)):
        new = torch.tensor(x).cuda()
        torch.cuda.synchronize()
        with torch.cuda.stream(writer):
            torch.cuda._sleep(DELAY)
            y = program.run({"x": given.copy_(new)}, stream=stream)["y"]
        with torch.cuda.stream(reader):
            assert_close(torch.from_dlpack(y).cpu().numpy(), expected)


def test_queued_replays_each_see_their_own_input(program, torch):
    inputs, expected = zip(*map(sample, range(40)), strict=True)
    given, results = torch.zeros(5, 3, 10, 10, device="cuda"), []
    every = torch.tensor(np.stack(inputs)).cuda()
    torch.cuda._sleep(DELAY)
    for x in every:
        results.append(torch.from_dlpack(program.run({"x": given.copy_(x)}, stream=0)["y"]).clone())
    assert_close(torch.stack(results).cpu().numpy(), np.stack(expected))


def test_two_threads_queue_on_streams_of_their_own(program, torch):
    def work(batch):
        x, expected = sample(batch, batch)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            feed = {"x": torch.tensor(x).cuda()}
            for _ in range(20):
                queued = [program.run(feed, stream=stream.cuda_stream)["y"] for _ in range(5)]
                for y in queued:
                    assert_close(np.asarray(y), expected)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (3, 700)))


def test_threads_share_a_program_with_arrays_on_the_host(program):
    inputs, expected = zip(*(sample(seed, 1 + seed % 3) for seed in range(24)), strict=True)
    with ThreadPoolExecutor(2) as pool:
        for y, right in zip(pool.map(program, inputs), expected, strict=True):
            assert_close(y, right)
