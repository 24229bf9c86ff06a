import itertools

import numpy as np
import pytest

from netkiln.codegen.memory import plan_arena
from netkiln.codegen.places import Buffer
from netkiln.ir import dims


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_live_together_never_overlap(seed):
    rng = np.random.default_rng(seed)
    steps, lives = [[] for _ in range(40)], {}
    for _ in range(60):
        nbytes = int(rng.integers(1, 5000)) * (dims.size("n") if rng.random() < 0.3 else 1)
        buffer, first = Buffer("arena", nbytes), int(rng.integers(34))
        lives[buffer] = set(range(first, first + int(rng.integers(1, 7))))
        steps[min(lives[buffer])].append(buffer)
        steps[max(lives[buffer])].append(buffer)
    arena = plan_arena(steps)
    for a, b in itertools.permutations(lives, 2):
        if not lives[a] & lives[b]:
            continue
        if a in arena.offsets and b in arena.offsets:
            assert not arena.offsets[a] <= arena.offsets[b] < arena.offsets[a] + a.nbytes
            assert arena.offsets[a] + a.nbytes <= arena.fixed
        elif a in arena.slot_of and b in arena.slot_of:
            assert arena.slot_of[a] != arena.slot_of[b]
            assert a.nbytes in arena.slots[arena.slot_of[a]]


def test_a_small_buffer_does_not_split_the_room_for_a_large_one():
    a, b, c = (Buffer("arena", nbytes) for nbytes in (6400, 64, 12800))
    assert plan_arena([[a], [a, b], [b, c]]).fixed == 12864


def test_a_chain_needs_two_buffers():
    buffers = [Buffer("arena", 640) for _ in range(50)]
    assert plan_arena(list(itertools.pairwise(buffers))).fixed == 1280
