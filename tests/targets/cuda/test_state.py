import pickle

import numpy as np
import pytest

import netkiln
from netkiln.ir.errors import InputError
from netkiln.targets.cuda.arrays import DeviceArray
from tests.onnx_models import assert_close, normal
from tests.stateful_models import CACHES, decoder, empty_caches, fed_back, recurrent, turns


def test_caches_grow_in_place_on_the_gpu(device):
    model = decoder("GroupQueryAttention")
    program, feeds = netkiln.compile(model, "cuda", state="auto"), [*turns(model, [9, 1, 3, 1])]
    state, addresses = program.make_state(14), set()
    for feed, expected in zip(feeds, fed_back(model, feeds, empty_caches(model)), strict=True):
        with pytest.raises(InputError, match="out of range"):
            program.run(feed | {"ids": feed["ids"] + 99}, state=state)
        assert_close(program.run(feed, state=pickle.loads(pickle.dumps(state))), expected)
        assert_close(outputs := program.run(feed, state=state), expected)
        assert all(type(y) is np.ndarray for y in outputs.values())
        addresses |= {state._tensors[name].address for name in CACHES}
    assert len(addresses) == len(CACHES)
    with pytest.raises(InputError, match="no room"):
        program.run([*turns(model, [14, 1])][1], state=state)


@pytest.mark.slow
def test_with_inputs_on_the_gpu_a_state_stays_there(device):
    program = netkiln.compile(recurrent(), "cuda", state="auto")
    feeds = [{"x": normal(2, 5, seed=i), "pick": np.int64([4, 0, 2])} for i in range(6)]
    first = {"h": np.zeros((2, 5), np.float32), "past": np.zeros((2, 0, 5), np.float32)}
    expected = fed_back(recurrent(), feeds, first, {"h": "hn", "past": "present"})
    state, pool = program.make_state(4), program._built.probed._library._pool
    for feed, outputs in zip(feeds, expected, strict=True):
        y = program(DeviceArray.of(pool, None, feed["x"], 1), feed["pick"], state=state)
        assert all(isinstance(x, DeviceArray) for x in (y, *state._tensors.values()))
        assert_close(np.asarray(y), outputs["y"])
