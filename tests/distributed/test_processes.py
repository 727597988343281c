"""Sharded layers in processes of their own."""

import re
from pathlib import Path

import pytest
from support.ranks import run_ranks

pytest.importorskip("paddle")

ON_EACH_RANK = Path(__file__).with_name("on_each_rank.py")
GUIDE = Path(__file__).parents[2] / "docs" / "distributed.md"


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_sharded_layers(count, tmp_path):
    options = ["-x", "-q", "--tb=short", "-p", "no:cacheprovider", "--backend", "paddle-cpu"]
    codes, logs = run_ranks(count, ["-m", "pytest", ON_EACH_RANK, *options], tmp_path)
    assert codes == [0] * count, "\n".join(logs)


def test_the_guides_example(tmp_path):
    example = "\n".join(re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    codes, logs = run_ranks(2, ["-c", example], tmp_path)
    assert codes == [0, 0], "\n".join(logs)
    assert "experts [0, 1, 2, 3]" in logs[0] and "experts [4, 5, 6, 7]" in logs[1]


DYING_RANK = """
import os, sys
import paddle
from fastdeploy_moe import FusedMoE

paddle.distributed.init_parallel_env()
paddle.seed(0)
layer = FusedMoE(64, 64, 5, 2).shard(mode=sys.argv[1])
x = paddle.randn([40, 64]).astype("bfloat16")
layer(x)
if paddle.distributed.get_rank() == int(sys.argv[2]):
    setattr(paddle.distributed, sys.argv[3], lambda *_, **__: os._exit(7))
for _ in range(3):
    layer(x)
"""


@pytest.mark.parametrize(
    ("mode", "victim", "moment"),
    [("all_to_all", 1, "all_gather"), ("tensor", 0, "all_reduce"), ("all_to_all", 2, "scatter")],
)
def test_when_a_rank_dies_the_others_end_with_an_error(mode, victim, moment, tmp_path):
    codes, logs = run_ranks(3, ["-c", DYING_RANK, mode, victim, moment], tmp_path)
    assert codes == [7 if rank == victim else 1 for rank in range(3)], "\n".join(logs)
    assert sum("could not reach the other ranks" in log for log in logs) == 2
