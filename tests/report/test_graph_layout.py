import random
import re
from itertools import combinations

import pytest

from netkiln.report.graph_layout import BOX_HEIGHT, BOX_WIDTH, draw


@pytest.mark.parametrize("seed", range(30))
def test_boxes_lie_apart_and_every_edge_leads_down_to_its_reader(seed):
    rng = random.Random(seed)
    reads = [rng.sample(range(i), min(i, rng.choice([0, 1, 1, 1, 2, 3]))) for i in range(seed + 1)]
    drawn = draw(reads)
    for x, y in drawn.corners:
        assert 0 <= x <= drawn.width - BOX_WIDTH and 0 <= y <= drawn.height - BOX_HEIGHT
    for (x, y), (u, v) in combinations(drawn.corners, 2):
        assert abs(x - u) >= BOX_WIDTH or abs(y - v) >= BOX_HEIGHT

    tops = {(x + BOX_WIDTH // 2, y): box for box, (x, y) in enumerate(drawn.corners)}
    found = set()
    for path in drawn.paths:
        curves = [list(map(int, re.findall(r"\d+", part))) for part in path.split("M")[1:]]
        start = tops[curves[0][0], curves[0][1] - BOX_HEIGHT]
        found |= {(start, tops[curve[6], curve[7]]) for curve in curves if len(curve) == 8}
    assert found == {(earlier, box) for box, some in enumerate(reads) for earlier in some}
