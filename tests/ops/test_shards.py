"""The ranks' shards, run one after another, add up to the whole layer. Needs no Paddle."""

import numpy as np
import pytest
from support.checks import assert_rows_close
from support.problems import QUANTIZED_FORMATS, Problem

from fastdeploy_moe import reference
from fastdeploy_moe.config import LayerConfig, LayerFormats
from fastdeploy_moe.distributed import Shard, balanced_placement
from fastdeploy_moe.formats import weight_format


def shard_of(arguments, shard, formats):
    """moe_experts' arguments for one rank."""
    local = arguments | {"expert_map": shard.expert_map}
    for argument, value in arguments.items():
        if "proj" in argument and value is not None:
            name = argument.replace("_scale", "_weight_scale")
            held = shard.holds(name)
            local[argument] = shard.take(name, value, formats) if held else None
    return local


def formats_of(problem):
    return LayerFormats(*[weight_format(problem.quant_method, problem.group_size)] * 2)


def shards_of(problem, ranks, mode, placement=None, shared_width=0):
    config = LayerConfig(
        problem.hidden,
        problem.width,
        problem.experts,
        problem.top_k,
        shared_intermediate_size=shared_width,
        activation=problem.activation,
    )
    return [
        Shard.of(config, rank, ranks, mode, placement, formats_of(problem)) for rank in range(ranks)
    ]


def assert_shards_add_up(backend, problem, shards):
    arguments = problem.arguments("moe_experts")
    parts = [
        backend.call("moe_experts", shard_of(arguments, shard, formats_of(problem)))
        for shard in shards
    ]
    total = np.sum(parts, axis=0, dtype=np.float32).astype(problem.dtype)
    assert_rows_close(total, reference.moe_experts(**arguments))


@pytest.mark.parametrize("mode", ["expert", "tensor"])
@pytest.mark.parametrize(
    ("problem", "ranks"),
    [
        (Problem(7, 64, 50, experts=5, biases=True), 3),
        (Problem(300, 72, 37, experts=5, biases=True, activation="swigluoai"), 4),
        (Problem(64, 128, 512, experts=32, top_k=8), 8),
        (Problem(1024, 128, 64, experts=256, top_k=8), 8),
    ],
    ids=str,
)
def test_shards_add_up(backend, mode, problem, ranks):
    assert_shards_add_up(backend, problem, shards_of(problem, ranks, mode))


@pytest.mark.parametrize(("quant_method", "group_size"), QUANTIZED_FORMATS)
@pytest.mark.parametrize(
    ("mode", "activation", "width"),
    [("expert", "swiglu", 128), ("tensor", "swiglu", 640), ("tensor", "swigluoai", 448)],
)
def test_quantised_shards_add_up(backend, quant_method, group_size, mode, activation, width):
    problem = Problem(9, 192, width, experts=5, activation=activation, biases=True)
    problem = problem.but(quant_method=quant_method, group_size=group_size)
    assert_shards_add_up(backend, problem, shards_of(problem, 3, mode))


def test_any_placement_adds_up(backend):
    problem = Problem(20, experts=5, biases=True)
    assert_shards_add_up(backend, problem, shards_of(problem, 3, "expert", [2, 0, 2, 1, 0]))


@pytest.mark.parametrize(
    ("width", "ranks", "widths"),
    [
        (2048, 8, [256] * 8),
        (1408, 4, [384, 384, 384, 256]),
        (768, 8, [96] * 8),
        (50, 3, [17, 17, 16]),
        (4, 4, [1] * 4),
    ],
)
def test_widths_are_round_where_that_costs_little(width, ranks, widths):
    shards = shards_of(Problem(width=width), ranks, "tensor")
    assert [len(shard.width) for shard in shards] == widths
    assert [column for shard in shards for column in shard.width] == list(range(width))


@pytest.mark.parametrize(
    ("quant_method", "shared_width", "widths"),
    [
        ("none", 2, [1, 1, 0]),
        ("weight_only_int8", 128, [64, 64, 0]),
        ("block_wise_fp8", 300, [300, 0, 0]),
    ],
)
def test_a_shared_expert_that_cannot_reach_every_rank(quant_method, shared_width, widths):
    shards = shards_of(Problem(quant_method=quant_method), 3, "expert", shared_width=shared_width)
    assert [len(shard.shared_width) for shard in shards] == widths


@pytest.mark.parametrize(
    ("problem", "mode", "placement", "message"),
    [
        (Problem(), "pipeline", None, "mode must be one of .*'pipeline'"),
        (Problem(experts=2), "expert", None, "2 experts .* not 3"),
        (Problem(width=2), "tensor", None, "at most 2 ranks, not 3"),
        (Problem(width=128, quant_method="weight_only_int4"), "tensor", None, "multiples of 64"),
        (
            Problem(width=256, quant_method="weight_only_int8", group_size=128),
            "tensor",
            None,
            "multiples of 128",
        ),
        (Problem(width=448, quant_method="block_wise_fp8"), "tensor", None, "of 128.* at 448"),
        (Problem(), "tensor", [0, 1, 2, 0], "placement must be None"),
        (Problem(), "expert", [0, 1, 2], "4 experts .* 3 entries"),
        (Problem(), "expert", [0, 1, 1, 0], r"every rank from 0 to 2.*\[0, 1\]"),
        (Problem(), "expert", [0, 1, 2, 3], r"\[0, 1, 2, 3\]"),
        (Problem(), "expert", [0, 1, 2, [0, 3]], r"\[0, 1, 2, 3\]"),
        (Problem(), "expert", [0, 1, 2, []], "expert 3 one or more different ranks"),
        (Problem(), "expert", [0, [1, 1], 2, 0], r"expert 1 .* \[1, 1\]"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(problem, mode, placement, message):
    with pytest.raises(ValueError, match=message):
        shards_of(problem, 3, mode, placement)


def test_balanced_placement_evens_the_load_and_the_memory():
    load = np.array([90, 80, 70, 5, 30, 20, 10, 0])
    placement = balanced_placement(load, 3)
    assert np.bincount(placement).tolist() == [3, 3, 2]
    assert sorted(np.bincount(placement, load)) == [100, 100, 105]


def rank_loads(placement, load, ranks):
    """Each rank's load and number of experts, if replicas take equal parts."""
    totals, slots = np.zeros(ranks), np.zeros(ranks, int)
    for holders, count in zip(map(np.atleast_1d, placement), load, strict=True):
        assert len(set(holders)) == len(holders)
        totals[holders] += count / len(holders)
        slots[holders] += 1
    return totals, slots


def test_spare_slots_go_to_the_busiest_experts():
    load = [120, 10, 60, 10, 10, 10]
    placement = balanced_placement(load, 3, spare_slots=3)
    assert [np.size(entry) for entry in placement] == [3, 1, 2, 1, 1, 1]
    totals, slots = rank_loads(placement, load, 3)
    assert (sorted(totals), slots.tolist()) == ([60, 80, 80], [3, 3, 3])


@pytest.mark.parametrize("seed", range(40))
def test_any_load_gives_a_placement_that_can_be_used(seed):
    rng = np.random.default_rng(seed)
    experts, ranks = rng.integers(2, 20), rng.integers(1, 9)
    spare_slots = rng.integers(max(ranks - experts, 0), experts * (ranks - 1) + 1)
    load = (100 * rng.pareto(1, experts)).astype(int) * (seed % 8 > 0)
    placement = balanced_placement(load, ranks, spare_slots)
    _, slots = rank_loads(placement, load, ranks)
    assert slots.sum() == experts + spare_slots and np.ptp(slots) <= 1
    shards = shards_of(Problem(experts=int(experts)), ranks, "expert", placement)
    assert [len(shard.experts) for shard in shards] == slots.tolist()


@pytest.mark.parametrize(
    ("load", "spare_slots", "message"),
    [
        ([1, 2, 3], 4, "0 to 3, which puts every expert on every rank"),
        ([1, 2, 3], -1, "spare_slots must be 0 to 3"),
        ([1, -2, 3], 0, "not negative, but holds -2"),
        ([1, np.nan, 3], 0, "holds nan"),
        ([[1, 2, 3]], 0, r"shape \[E\]"),
    ],
)
def test_a_placement_that_cannot_be_made_says_why(load, spare_slots, message):
    with pytest.raises(ValueError, match=message):
        balanced_placement(load, 2, spare_slots)
