"""Real ranks, which decide differently or at different times, and must not wait for each other."""

from pathlib import Path

from support.ranks import run_ranks

EACH_RANK = """
import os, sys
sys.path.insert(0, sys.argv[1])
import paddle
import fastdeploy_moe_plugin
from support import fastdeploy
from support.checks import assert_rows_close
from support.fastdeploy import HIDDEN, Gate, calls, expected
from support.layers import array, tokens

def sums_with_paddle(self, layer, x, gate):
    output = fastdeploy.block(self, layer, x, gate(x)).astype("float32")
    paddle.distributed.all_reduce(output)
    return output.astype(x.dtype)

paddle.distributed.init_parallel_env()
rank, gate = paddle.distributed.get_rank(), Gate()
for replaced, is_on, is_served in [
    ({}, True, True),
    ({}, rank == 0, rank == 0),
    ({"apply_tp": sums_with_paddle}, rank == 1, False),
]:
    build = fastdeploy.release("2.2", **replaced)
    os.environ["FASTDEPLOY_MOE_PLUGIN"] = str(int(is_on))
    fastdeploy_moe_plugin.register()
    shards = [build(tp_size=2, seed=seed) for seed in range(2)]
    layer = shards[rank]
    layer.load(seed=rank, size=rank)  # Rank 0 cannot prove anything yet.
    layer(tokens(70, HIDDEN), gate)
    layer.load(seed=rank)
    for count in (70, 1, 5):
        x = tokens(count, HIDDEN)
        calls.clear()
        output = layer(x, gate)
        assert_rows_close(array(output), sum(expected(shard, x, gate) for shard in shards))
    assert calls["block"] == (not is_served), calls
"""


def test_every_rank_gets_the_sum_whatever_each_decides(tmp_path):
    codes, logs = run_ranks(2, ["-c", EACH_RANK, Path(__file__).parents[1]], tmp_path)
    assert codes == [0, 0], "\n".join(logs)
    assert "it communicates through all_reduce" in logs[1]
