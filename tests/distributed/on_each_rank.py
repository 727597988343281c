"""Tests that all ranks run in step. test_processes.py starts them, with 1 to 4 ranks."""

import copy
import json
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
import safetensors.numpy
from support.checks import assert_rows_close, assert_same_bits
from support.layers import LATER_OPTIONS, array, tensor
from support.problems import BF16, FP8, FP16, FP32, floats, ints
from support.ranks import free_port
from support.stored import StoredItem, unpack

from fastdeploy_moe import FusedMoE
from fastdeploy_moe.distributed import balanced_placement
from fastdeploy_moe.distributed.ranks import Ranks

RANK, RANKS = dist.get_rank(), dist.get_world_size()
LAST = RANKS - 1
HIDDEN, EXPERTS = 128, 5

each_mode = pytest.mark.parametrize("mode", ["expert", "tensor", "all_to_all"])
with_others = pytest.mark.skipif(RANKS == 1, reason="needs a second rank")


@pytest.fixture(scope="module", autouse=True)
def process_group():
    if RANKS > 1:
        with pytest.raises(RuntimeError, match="init_parallel_env"):
            make_layer().shard()
        dist.init_parallel_env()
    yield
    if RANKS > 1:
        dist.barrier()


def make_layer(width=50, seed=0, **options):
    paddle.seed(seed)
    options = {"shared_intermediate_size": 23, "with_bias": True} | options
    layer = FusedMoE(HIDDEN, width, EXPERTS, 2, **options)
    if layer.with_bias:  # large enough that counting it twice would show
        shape = layer.down_proj_bias.shape
        layer.down_proj_bias.set_value(paddle.randn(shape).astype(layer.down_proj_bias.dtype))
    return layer


def tokens(mode, count=9, dtype=BF16):
    """The same on every rank, or in all-to-all mode each rank's own, and none for the last."""
    seed = 0
    if mode == "all_to_all":
        seed, count = RANK, 0 if RANK == LAST > 0 else count + 11 * RANK
    return tensor(np.random.default_rng(seed).standard_normal((count, HIDDEN)).astype(dtype))


def assert_agree(sharded, whole, x, **routing):
    output = sharded(x, **routing)
    assert output.dtype == x.dtype
    assert_rows_close(array(output), array(whole(x, **routing)))


def expert_bytes(layer):
    """What the parameters keep alive, which for a view is more than their size."""
    if not hasattr(paddle.Tensor, "_holder_size"):
        pytest.skip("Paddle 3.0 does not tell the size of a tensor's buffer")
    return sum(p._holder_size() for name, p in layer.named_parameters() if "proj" in name)


@each_mode
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {}),
        (FP16, {"activation": "swigluoai", "shared_intermediate_size": 0}),
        (FP32, {"scoring": "sigmoid", "use_correction_bias": True, "routed_scaling_factor": 2.5}),
        (BF16, {"with_bias": False, "shared_intermediate_size": 1, "shared_expert_gate": True}),
        (BF16, LATER_OPTIONS),
        (BF16, {"activation": "relu2", "shared_activation": "geglu"}),
    ],
)
def test_agrees_with_one_rank(mode, dtype, options):
    layer = make_layer(dtype=dtype.name, **options)
    sharded = layer.shard(mode=mode)
    for count in (0, 1, 300):
        assert_agree(sharded, layer, tokens(mode, count, dtype))
    x = tokens(mode, dtype=dtype).unsqueeze(0)
    assert_agree(sharded, layer, x)
    assert_same_bits(array(sharded(x)), array(sharded(x)))


@each_mode
@pytest.mark.parametrize(
    ("quant_method", "group_size"),
    [
        ("weight_only_int8", -1),
        ("weight_only_int4", 64),
        ("weight_only_int8", 128),
        ("block_wise_fp8", -1),
    ],
)
def test_quantised_layers(mode, quant_method, group_size):
    layer = make_layer(640, shared_intermediate_size=256)
    quantised = layer.quantize(quant_method, group_size=group_size)
    assert_agree(quantised.shard(mode=mode), quantised, tokens(mode))


@each_mode
def test_a_shard_can_be_quantised(mode):
    layer = make_layer(768, shared_intermediate_size=768)
    options = {"quant_method": "weight_only_int4", "group_size": 64}
    assert_agree(
        layer.shard(mode=mode).quantize(**options), layer.quantize(**options), tokens(mode)
    )


@with_others
def test_a_split_that_breaks_a_quantised_block_is_refused():
    layer = make_layer(64, shared_intermediate_size=0)
    with pytest.raises(ValueError, match="only at multiples of 64"):
        layer.quantize("weight_only_int8").shard(mode="tensor")
    with pytest.raises(ValueError, match=r"this rank's shard.*multiple of 64"):
        layer.shard(mode="tensor").quantize("weight_only_int8")


@each_mode
@pytest.mark.parametrize("ids", [[0, 0], [4, -1], [-1, -1], [0, 4]])
def test_ranks_that_receive_no_tokens(mode, ids):
    layer, x = make_layer(), tokens(mode)
    routing = {
        "topk_idx": tensor(np.tile(ids, (x.shape[0], 1))),
        "topk_weight": paddle.full([x.shape[0], 2], 0.5),
    }
    assert_agree(layer.shard(mode=mode), layer, x, **routing)


@each_mode
def test_a_nan_reaches_no_other_token(mode):
    sharded, x = make_layer().shard(mode=mode), array(tokens(mode))
    clean = array(sharded(tensor(x)))
    x[:1] = np.nan
    assert_rows_close(array(sharded(tensor(x)))[1:], clean[1:])


@each_mode
def test_each_rank_holds_its_shard_and_the_first_layer_stays(mode):
    layer = make_layer(512, shared_intermediate_size=0)
    x = tokens(mode)
    before = layer(x)
    sharded = layer.shard(mode=mode)
    largest = 1.125 / RANKS if mode == "tensor" else -(-EXPERTS // RANKS) / EXPERTS
    assert expert_bytes(sharded) <= 1.02 * largest * expert_bytes(layer)
    for weight in sharded.parameters():
        weight.set_value(np.zeros_like(weight.numpy()))
    assert_same_bits(array(layer(x)), array(before))


@each_mode
def test_copies_and_state_dicts(mode):
    layer = make_layer()
    sharded = layer.shard(mode=mode)
    restored = make_layer(seed=1).shard(mode=mode)
    restored.set_state_dict(sharded.state_dict())
    for other in (restored, copy.deepcopy(sharded), pickle.loads(pickle.dumps(sharded))):
        assert_agree(other, layer, tokens(mode))
    assert_agree(sharded.astype("float32"), layer.astype("float32"), tokens(mode, dtype=FP32))


@with_others
@pytest.mark.parametrize("mode", ["expert", "all_to_all"])
def test_the_state_of_another_placement_or_of_the_whole_layer(mode):
    layer = make_layer()
    saved = layer.shard(mode=mode, placement=[e % RANKS for e in reversed(range(EXPERTS))])
    model = paddle.nn.Sequential(layer.shard(mode=mode))
    with pytest.raises(ValueError, match="the placement that were saved"):
        model.set_state_dict(paddle.nn.Sequential(saved).state_dict())
    with pytest.raises(ValueError, match="that were saved"):
        model[0].set_state_dict(layer.state_dict())
    assert_agree(model, layer, tokens(mode))


@pytest.fixture
def common_folder(tmp_path):
    folder = [tmp_path]
    if RANKS > 1:
        dist.broadcast_object_list(folder, src=0)
    return folder[0]


@each_mode
@pytest.mark.parametrize("when", ["before saving", "while loading"])
def test_a_shard_of_a_saved_layer(mode, when, common_folder):
    layer = make_layer(256, shared_intermediate_size=256, **LATER_OPTIONS)
    quantised = layer.quantize("weight_only_int4")
    (quantised if when == "before saving" else layer).save_pretrained(common_folder)
    loaded = FusedMoE.from_pretrained(common_folder, shard=mode, quant_method="weight_only_int4")
    assert_agree(loaded, quantised, tokens(mode))
    expected = quantised.shard(mode=mode).state_dict()
    assert loaded.state_dict().keys() == expected.keys()
    for name, weight in loaded.state_dict().items():
        assert_same_bits(array(weight), array(expected[name]))


@pytest.mark.skipif(RANKS != 2, reason="they were stored by two ranks")
@each_mode
def test_shards_stored_by_an_earlier_release(mode, tmp_path):
    item = StoredItem(unpack(tmp_path) / f"{mode}_rank{RANK}")
    item.assert_same_output(item.unpickled())
    paddle.seed(0)
    restored = item.random_layer().shard(mode=mode, placement=item.case["placement"])
    assert restored.set_state_dict(item.state_dict()) == ([], [])
    item.assert_same_output(restored)


@each_mode
def test_backward_and_export_are_refused(mode, tmp_path):
    sharded = make_layer().shard(mode=mode)
    with pytest.raises(Exception, match=r"(?i)inference"):
        sharded(tokens("expert")).astype("float32").sum().backward()
    spec = [paddle.static.InputSpec([-1, HIDDEN], "bfloat16")]
    with pytest.raises(RuntimeError, match="only eagerly"):
        paddle.jit.save(sharded, str(tmp_path / "layer"), input_spec=spec)


@pytest.fixture(scope="module")
def all_but_the_first():
    """Paddle's gloo groups all meet under the same keys, where a second one can find the first's
    addresses. So this one meets in a store of its own."""
    port = [free_port()]
    dist.broadcast_object_list(port, src=0)
    store = paddle.base.core.TCPStore("127.0.0.1", port[0], RANK == 0, RANKS, 60)
    with mock.patch.object(dist.collective, "_default_store", store):
        group = dist.new_group(list(range(1, RANKS)))
    yield group


@with_others
@each_mode
def test_a_group_of_some_ranks(mode, all_but_the_first):
    group, layer = all_but_the_first, make_layer()
    if RANK:
        assert_agree(layer.shard(group, mode=mode), layer, tokens(mode))
    else:
        with pytest.raises(ValueError, match="group must include this process"):
            layer.shard(group, mode=mode)


@pytest.mark.parametrize("mode", ["expert", "all_to_all"])
def test_load_counts_give_a_placement(mode):
    layer, x = make_layer(), tokens(mode, 50)
    ids = layer.route(x)[0]
    expected = tensor(np.bincount(array(ids).ravel(), minlength=EXPERTS))
    if mode == "all_to_all" and RANKS > 1:
        dist.all_reduce(expected)
    load = layer.shard(mode=mode).expert_load(ids)
    assert_same_bits(array(load), array(expected))

    placement = balanced_placement(load, RANKS)
    balanced = layer.shard(mode=mode, placement=placement)
    assert balanced.share.experts == [e for e in range(EXPERTS) if placement[e] == RANK]
    assert_agree(balanced, layer, x)


def test_load_counts_skip_negative_ids_and_refuse_large_ones():
    layer = make_layer()
    assert layer.expert_load(tensor(ints([[4, -1], [4, 0]]))).tolist() == [1, 0, 0, 0, 2]
    with pytest.raises(ValueError, match=r"topk_idx must be below the 5 experts.*5"):
        layer.expert_load(tensor(ints([[5]])))


@with_others
def test_a_token_travels_once_to_each_rank_that_it_needs():
    sharded = make_layer().shard(mode="all_to_all")
    # Experts 0 and 1 are on the first rank, and expert 4 is on the last.
    ids = tensor(ints([[0, 1], [1, 4], [-1, -1]]))
    with mock.patch.object(
        Ranks, "exchange", autospec=True, side_effect=Ranks.exchange
    ) as exchange:
        sharded(tokens("expert", 3), topk_idx=ids, topk_weight=paddle.ones([3, 2]))
    *outward, back = (call.args[1:] for call in exchange.call_args_list)
    assert outward[0][1].tolist() == [[2, *[0] * (RANKS - 2), 1]] * RANKS
    assert sum(array(rows).nbytes for rows, _ in outward) == 3 * (2 * HIDDEN + 8 * 2)
    assert array(back[0]).nbytes == {0: 2, LAST: 1}.get(RANK, 0) * RANKS * 2 * HIDDEN


@with_others
@pytest.mark.parametrize("ids", [[0, 0], [4, 2]])
def test_the_all_to_all_that_nccl_would_use(ids, monkeypatch):
    """gloo has no such collective, so this one is made of an all-gather."""

    def alltoall_single(*, out_tensor, in_tensor, in_split_sizes, out_split_sizes, group):
        assert in_tensor.shape[0] == sum(in_split_sizes) and all(in_split_sizes)
        assert out_tensor.shape[0] == sum(out_split_sizes) and all(out_split_sizes)
        everything = []
        parts = np.split(array(in_tensor), np.cumsum(in_split_sizes)[:-1])
        dist.all_gather_object(everything, parts, group)
        assert [len(parts[RANK]) for parts in everything] == out_split_sizes
        out_tensor.copy_(tensor(np.concatenate([parts[RANK] for parts in everything])), True)

    monkeypatch.setattr(
        dist,
        "alltoall_single",
        mock.create_autospec(dist.alltoall_single, side_effect=alltoall_single),
    )
    monkeypatch.setattr(dist.communication.group.Group, "backend", "NCCL")
    test_ranks_that_receive_no_tokens("all_to_all", ids)
    assert dist.alltoall_single.called


@with_others
@pytest.mark.parametrize(
    ("message", "layer_options", "options"),
    [
        ("moe_intermediate_size: rank 0 has 50, but rank . has 60", {"width": 60}, {}),
        ("the weights' dtype", {"dtype": "float16"}, {}),
        ("the router's weights", {"seed": 1}, {}),
        ("mode: rank 0 has 'expert'", {}, {"mode": "tensor"}),
        ("placement", {}, {"placement": [(e + 1) % RANKS for e in range(EXPERTS)]}),
    ],
)
def test_ranks_that_disagree_about_the_layer(message, layer_options, options):
    if RANK != LAST:
        layer_options = options = {}
    with pytest.raises(ValueError, match=f"the ranks disagree about {message}"):
        make_layer(**layer_options).shard(**options)


@with_others
@pytest.mark.parametrize("mode", ["expert", "tensor"])
def test_ranks_that_disagree_about_the_tokens(mode):
    layer = make_layer()
    sharded = layer.shard(mode=mode)
    with pytest.raises(ValueError, match=r"x's shape: rank 0 has \[3, 128\].*has \[4, 128\]"):
        sharded(tokens(mode, 4 if RANK == LAST else 3))
    sharded.check_ranks = False
    with mock.patch.object(dist, "all_gather", side_effect=AssertionError):
        assert_agree(sharded, layer, tokens(mode))


@with_others
def test_ranks_that_are_out_of_step():
    layer = make_layer()
    sharded = layer.shard()
    with pytest.raises(ValueError, match="disagree about what to do"):
        layer.shard() if RANK == LAST else sharded(tokens("expert"))


@with_others
@each_mode
@pytest.mark.parametrize("mistake", ["x", "topk_idx", "share"])
def test_a_mistake_on_one_rank_raises_on_all_and_the_next_call_works(mode, mistake):
    layer = make_layer()
    sharded = layer.shard(mode=mode)
    mistaken, x, ids = copy.deepcopy(sharded), array(tokens("expert", 1)), [0, 1]
    if RANK == 0 and mistake == "x":
        x = x[:, 1:]
    if RANK == 0 and mistake == "topk_idx":
        ids = [0, EXPERTS]
    if RANK == 0 and mistake == "share":
        mistaken.share_rank.set_value(ints([1]))
    message = {"x": "127", "topk_idx": "topk_idx", "share": "the shard of rank 1"}[mistake]
    error, origin = (ValueError, "") if RANK == 0 else (RuntimeError, "rank 0 could not call.*")
    with pytest.raises(error, match=origin + message):
        mistaken(tensor(x), topk_idx=tensor(ints([ids])), topk_weight=paddle.ones([1, 2]))
    assert_agree(sharded, layer, tokens(mode))


def write_checkpoint(folder, kind):
    """Layer 0 of a DeepSeek-V3 model, plain or FP8, or of a gpt-oss model."""
    rng, width = np.random.default_rng(0), 1536
    config = {"hidden_size": HIDDEN, "num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    if kind == "gpt_oss":
        config |= {"model_type": kind, "intermediate_size": width}
        shapes = {
            "router.weight": (EXPERTS, HIDDEN),
            "router.bias": (EXPERTS,),
            "experts.gate_up_proj": (EXPERTS, HIDDEN, 2 * width),
            "experts.gate_up_proj_bias": (EXPERTS, 2 * width),
            "experts.down_proj": (EXPERTS, width, HIDDEN),
            "experts.down_proj_bias": (EXPERTS, HIDDEN),
        }
    else:
        config |= {"model_type": "deepseek_v3", "moe_intermediate_size": width}
        config |= {"n_group": 1, "topk_group": 1}
        shapes = {"gate.weight": (EXPERTS, HIDDEN), "gate.e_score_correction_bias": (EXPERTS,)}
        for owner in ("shared_experts", *(f"experts.{e}" for e in range(EXPERTS))):
            shapes[f"{owner}.down_proj.weight"] = (HIDDEN, width)
            shapes |= {f"{owner}.{half}_proj.weight": (width, HIDDEN) for half in ("gate", "up")}
    tensors = {name: rng.standard_normal(shape, FP32) / 16 for name, shape in shapes.items()}
    if "fp8" in kind:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
        quantised = "proj" if kind == "fp8" else ".experts."
        for name in [name for name in shapes if quantised in f".{name}"]:
            tensors[name] = tensors[name].astype(FP8)
            tensors[f"{name}_scale_inv"] = floats(rng.uniform(0.5, 2, ints(shapes[name]) // 128))
    (folder / "config.json").write_text(json.dumps(config))
    named = {f"model.layers.0.mlp.{name}": value for name, value in tensors.items()}
    safetensors.numpy.save_file(named, folder / "model.safetensors")


@each_mode
@pytest.mark.parametrize("kind", ["deepseek_v3", "fp8", "fp8 but for the shared expert", "gpt_oss"])
def test_from_pretrained_reads_only_a_shard(mode, kind, tmp_path):
    write_checkpoint(tmp_path, kind)
    whole = FusedMoE.from_pretrained(tmp_path, 0)
    placement = None if mode == "tensor" else [e % RANKS for e in range(EXPERTS)]
    tracemalloc.start()
    loaded = FusedMoE.from_pretrained(tmp_path, 0, shard=mode, placement=placement)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.9 * expert_bytes(loaded) < peak < 1.5 * expert_bytes(loaded)
    assert_agree(loaded, whole, tokens(mode))

    expected = whole.shard(mode=mode, placement=placement).state_dict()
    assert loaded.state_dict().keys() == expected.keys()
    for name, weight in loaded.state_dict().items():
        assert_same_bits(array(weight), array(expected[name]))


@with_others
def test_a_rank_that_cannot_read_the_checkpoint(tmp_path):
    if RANK != LAST:
        write_checkpoint(tmp_path, "gpt_oss")
    with pytest.raises(FileNotFoundError if RANK == LAST else RuntimeError, match=r"config\.json"):
        FusedMoE.from_pretrained(tmp_path, 0, shard="expert")
