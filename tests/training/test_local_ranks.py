from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import numpy as np
import pytest

import marl
from marl.distributed.local_ranks import SocketCommunicator


def three_ranks():
    near, far = zip(Pipe(), Pipe(), strict=True)
    followers = [SocketCommunicator([link], rank, 3) for rank, link in enumerate(far, 1)]
    return [SocketCommunicator(near, 0, 3), *followers]


@pytest.mark.parametrize("rows", [2, 200_000])
def test_every_rank_gets_the_sum_of_small_and_of_large_arrays(rows):
    def sums(comm):
        own = np.arange(2.0 * rows).reshape(2, rows) * (comm.rank + 1)
        return comm.all_reduce_sum(own.T.astype(np.float32)), comm.all_reduce_sum(own)

    with ThreadPoolExecutor(3) as threads:
        for transposed, plain in threads.map(sums, three_ranks()):
            np.testing.assert_array_equal(plain, 6 * np.arange(2 * rows).reshape(2, rows))
            np.testing.assert_array_equal(transposed, plain.T)


@pytest.mark.parametrize("rows", [2, 200_000])
def test_a_rank_that_is_gone_is_named(rows):
    leader, follower, _ = three_ranks()
    follower.close()
    with pytest.raises(marl.MarlError, match="its link closed"):
        leader.all_reduce_sum(np.ones(rows))
