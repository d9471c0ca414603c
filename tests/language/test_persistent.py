"""Persistent loops."""

import numpy as np
from helpers import on_each_kind_of_target

import tilewright as tw
import tilewright.language as T


def test_persistent_loops_visit_each_point_once(target):
    @T.prim_func
    def kernel(Visits: T.Tensor((3, 5, 11), "int32")):
        with T.Kernel(4) as worker:
            for i, j in T.Persistent([5, 11], 4, worker, group_size=4):
                Visits[0, i, j] += 1 + worker
            for row, major in ((1, True), (2, False)):
                tiles = T.PersistentTileScheduler(5, 11, swizzle_size=3, column_major=major)
                tiles.init(worker)
                while tiles.valid():
                    Visits[row, tiles.m_idx, tiles.n_idx] += 1 + tiles.current_iter * 4 + worker
                    tiles.next_tile()

    visits, (i, j) = np.zeros((3, 5, 11), np.int32), np.indices((5, 11))
    tw.compile(kernel, target=target)(visits)
    assert (visits[0] == 1 + (j // 4 * 20 + i * 4 + j % 4) % 4).all()
    assert sorted(visits[1].ravel()) == sorted(visits[2].ravel()) == list(range(1, 56))
    assert visits[1, 1, :3].tolist() == visits[2, :3, 1].tolist() == [4, 5, 6]


@on_each_kind_of_target("interpret")
def test_a_scheduler_gives_the_position_of_any_tile(run):
    @T.prim_func
    def kernel(Out: T.Tensor((3, 2), "int32")):
        with T.Kernel():
            tiles = T.PersistentTileScheduler(4, 5, num_workers=3, swizzle_size=2)
            tiles.init(4)
            tiles.next_tile()
            Out[0, :] = [tiles.linear_idx, tiles.current_iter]
            Out[1, :] = tiles.coord(17)
            tiles.update_current_idx(11)
            Out[2, :] = [tiles.m_idx, tiles.n_idx]

    assert run(kernel).tolist() == [[7, 1], [1, 4], [1, 3]]
