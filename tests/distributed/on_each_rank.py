"""Tests that all ranks run in step. test_processes.py starts them, with 1 to 4 ranks."""

import contextlib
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
from fastdeploy_moe.distributed import agreement, balanced_placement, cpu_calls, gpu_calls
from fastdeploy_moe.distributed.ranks import Ranks

RANK, RANKS = dist.get_rank(), dist.get_world_size()
LAST = RANKS - 1
HIDDEN, EXPERTS = 128, 5

each_mode = pytest.mark.parametrize("mode", ["expert", "tensor", "all_to_all"])
# With the most tokens a rank, all-to-all mode takes another path.
each_path = pytest.mark.parametrize(
    ("mode", "most"), [("expert", None), ("tensor", None), ("all_to_all", None), ("all_to_all", 48)]
)
with_others = pytest.mark.skipif(RANKS == 1, reason="needs a second rank")
with_a_few = pytest.mark.skipif(RANKS not in (2, 3), reason="needs a second rank, and no fourth")


@pytest.fixture(scope="module", autouse=True)
def process_group():
    if RANKS > 1:
        with pytest.raises(RuntimeError, match="init_parallel_env"):
            make_layer().shard()
        dist.init_parallel_env()
    yield
    if RANKS > 1:
        dist.barrier()


def alltoall_single(*, out_tensor, in_tensor, in_split_sizes, out_split_sizes, group):
    """gloo has no such collective, so this one is made of all-gathers."""
    assert in_tensor.shape[0] == sum(in_split_sizes) and all(in_split_sizes)
    assert out_tensor.shape[0] == sum(out_split_sizes) and all(out_split_sizes)
    everything = []
    parts = np.split(array(in_tensor), np.cumsum(in_split_sizes)[:-1])
    dist.all_gather_object(everything, parts, group)
    assert [len(parts[RANK]) for parts in everything] == out_split_sizes
    out_tensor.copy_(tensor(np.concatenate([parts[RANK] for parts in everything])), True)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The ranks make a GPU's calls, on CPU tensors."""
    monkeypatch.setattr("fastdeploy_moe.distributed.layer.calls_on", lambda place: gpu_calls)
    stand_in = mock.create_autospec(dist.alltoall_single, side_effect=alltoall_single)
    monkeypatch.setattr(dist, "alltoall_single", stand_in)


@pytest.fixture(params=["cpu", "gpu"][: 1 + (RANKS in (2, 3))])
def each_devices_calls(request):
    if request.param == "gpu":
        request.getfixturevalue("as_on_a_gpu")


on_each_device = pytest.mark.usefixtures("each_devices_calls")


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


@on_each_device
@each_path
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
def test_agrees_with_one_rank(mode, most, dtype, options):
    layer = make_layer(dtype=dtype.name, **options)
    sharded = layer.shard(mode=mode, max_tokens_per_rank=most)
    for count in (0, 1, 15 if most else 300):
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
        ("mxfp4", 32),
        ("nvfp4", 16),
        ("weight_only_fp8", -1),
    ],
)
def test_quantised_layers(mode, quant_method, group_size):
    layer = make_layer(640, shared_intermediate_size=256)
    quantised = layer.quantize(quant_method, group_size=group_size)
    assert_agree(quantised.shard(mode=mode), quantised, tokens(mode))


@each_mode
def test_a_shard_can_be_quantised(mode):
    layer = make_layer(768, shared_intermediate_size=768)
    options = {"quant_method": "weight_only_int4", "group_size": 64, "zero_points": True}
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


@on_each_device
@each_path
@pytest.mark.parametrize("ids", [[0, 0], [4, -1], [-1, -1], [0, 4]])
def test_ranks_that_receive_no_tokens(mode, most, ids):
    layer, x = make_layer(), tokens(mode)
    routing = {
        "topk_idx": tensor(np.tile(ids, (x.shape[0], 1))),
        "topk_weight": paddle.full([x.shape[0], 2], 0.5),
    }
    assert_agree(layer.shard(mode=mode, max_tokens_per_rank=most), layer, x, **routing)


@on_each_device
@each_path
def test_a_nan_reaches_no_other_token(mode, most):
    sharded, x = make_layer().shard(mode=mode, max_tokens_per_rank=most), array(tokens(mode))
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


@each_path
def test_copies_and_state_dicts(mode, most):
    layer = make_layer()
    sharded = layer.shard(mode=mode, max_tokens_per_rank=most)
    restored = make_layer(seed=1).shard(mode=mode, max_tokens_per_rank=most)
    for called in (sharded, restored):
        called(tokens(mode))
    restored.set_state_dict(sharded.state_dict())
    for other in (restored, copy.deepcopy(sharded), pickle.loads(pickle.dumps(sharded))):
        assert other.max_tokens_per_rank == most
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


@on_each_device
@each_path
@pytest.mark.filterwarnings("ignore:amp_guard can only")
def test_amp_casts_x_and_nothing_else(mode, most):
    layer, x = make_layer(), tokens(mode, dtype=FP32)
    sharded = layer.shard(mode=mode, max_tokens_per_rank=most)
    expected = layer(x.astype("bfloat16"), *layer.route(x))
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        # On a CPU, the context leaves AMP off.
        paddle.base.core._get_amp_attrs()._amp_level = paddle.base.core.AmpLevel.O2
        output = sharded(x)
    assert output.dtype == expected.dtype
    assert_rows_close(array(output), array(expected))


@on_each_device
@each_path
def test_backward_and_export_are_refused(mode, most, tmp_path):
    sharded = make_layer().shard(mode=mode, max_tokens_per_rank=most)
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


@on_each_device
@with_others
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize(
    ("mode", "most"), [("expert", None), ("all_to_all", None), ("all_to_all", 48)]
)
def test_replicas_compute_each_slot_once(mode, most, batch_invariant, tmp_path):
    layer, x = make_layer(batch_invariant=batch_invariant), tokens(mode)
    options = {"placement": [list(range(RANKS)), 0, [LAST, 0], [LAST], 0]}
    options["max_tokens_per_rank"] = most
    sharded = layer.shard(mode=mode, **options)
    assert sharded.share.experts == {0: [0, 1, 2, 4], LAST: [0, 2, 3]}.get(RANK, [0])
    layer.save_pretrained(tmp_path)
    loaded = FusedMoE.from_pretrained(tmp_path, shard=mode, **options)
    for other in (sharded, loaded, pickle.loads(pickle.dumps(sharded))):
        assert_agree(other, layer, x)
    ids, weights = layer.route(-x)
    assert_agree(sharded, layer, x, topk_idx=ids.astype("int64"), topk_weight=weights)
    if batch_invariant:
        assert_same_bits(array(sharded(tensor(array(x)[3:]))), array(sharded(x))[3:])


@on_each_device
@each_path
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_one_strided_token_of_an_odd_size(mode, most, dtype):
    paddle.seed(0)
    layer = FusedMoE(45, 64, EXPERTS, 3, dtype=dtype.name)
    sharded, x = layer.shard(mode=mode, max_tokens_per_rank=most), tokens("expert", 2, dtype)
    x = x[1 if RANK == 0 or mode != "all_to_all" else 2 :, 1:91:2]
    assert_agree(sharded, layer, x)
    ids, weights = layer.route(x)
    assert_agree(
        sharded, layer, x, topk_idx=ids.astype("int64"), topk_weight=weights.astype(x.dtype)
    )


@on_each_device
@each_path
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_arguments_that_are_slices_of_a_batch(mode, most, dtype):
    layer, batch = make_layer(dtype=dtype.name), tokens("expert", 9, dtype)
    sharded, (ids, weights) = layer.shard(mode=mode, max_tokens_per_rank=most), layer.route(batch)
    x = batch[2:4] if RANK == LAST else tensor(array(batch)[2:4])
    assert_agree(sharded, layer, x)
    assert_agree(sharded, layer, x, topk_idx=ids[2:4], topk_weight=weights[2:4])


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
    with mock.patch.object(cpu_calls, "_exchange", side_effect=cpu_calls._exchange) as exchange:
        sharded(tokens("expert", 3), topk_idx=ids, topk_weight=paddle.ones([3, 2]))
    (rows, traffic), (answers, _) = (call.args[2:] for call in exchange.call_args_list)
    assert traffic == [[2, *[0] * (RANKS - 2), 1]] * RANKS
    assert rows.nbytes == 3 * (2 * HIDDEN + 8 * 2)
    assert answers.nbytes == {0: 2, LAST: 1}.get(RANK, 0) * RANKS * 2 * HIDDEN


@with_a_few
@each_path
def test_an_output_outlives_later_calls(mode, most):
    sharded, x = make_layer().shard(mode=mode, max_tokens_per_rank=most), tokens("expert", 2)
    output = sharded(x)
    before = array(output)
    sharded(-x)
    assert_same_bits(array(output), before)


@with_a_few
@each_path
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_sum_past_the_range_of_float16_is_infinite(mode, most):
    layer = make_layer(dtype="float16")
    layer.down_proj_bias.set_value(np.full(layer.down_proj_bias.shape, 40_000, FP16))
    sharded = layer.shard(mode=mode, max_tokens_per_rank=most)
    output = sharded(tokens("expert", 1, FP16), tensor(ints([[0, 4]])), paddle.ones([1, 2]))
    assert np.isposinf(array(output)).all()


@with_a_few
@on_each_device
@each_path
def test_a_negative_id_is_skipped_whatever_its_low_bits(mode, most):
    layer, ids = make_layer(), tensor(np.array([[4, -(2**32)]]))
    sharded = layer.shard(mode=mode, max_tokens_per_rank=most)
    assert_agree(sharded, layer, tokens("expert", 1), topk_idx=ids, topk_weight=paddle.ones([1, 2]))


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


@contextlib.contextmanager
def traffic():
    """Yields a list that gets the name of each collective, and the bytes given to it."""
    log, talk = [], Ranks._talk

    def logged(self, collective, *arguments, **keywords):
        sent = arguments[collective is dist.all_gather]
        log.append((collective.__name__, int(sent.size) * sent.element_size()))
        talk(self, collective, *arguments, **keywords)

    with mock.patch.object(Ranks, "_talk", logged):
        yield log


@with_a_few
@each_path
def test_a_steady_call_sends_its_data_and_a_stamp(mode, most):
    layers = [make_layer(seed=seed).shard(mode=mode, max_tokens_per_rank=most) for seed in (0, 1)]
    x = tokens("expert", 3)
    layers[0](x)
    with traffic() as log:
        layers[1](x)  # its first call, but not the group's
    if most:
        answers = [("scatter", most * 2 * HIDDEN)] * RANKS
        assert log == [("all_gather", most * (2 * HIDDEN + 8 * 2) + 4), *answers]
    elif mode == "all_to_all":
        assert log[0] == ("all_gather", 4 + 4 * RANKS)
        assert {name for name, _ in log[1:]} == {"scatter"}
    else:
        assert log == [("all_reduce", 3 * 4 * HIDDEN + 4 * RANKS)]


@with_a_few
def test_a_new_shape_costs_one_collective_for_all_layers():
    model = paddle.nn.Sequential(*(make_layer(seed=seed).shard() for seed in range(3)))
    model(tokens("expert", 1))
    with traffic() as log:
        model(tokens("expert", 2))
    assert log == [("all_reduce", count * 4 * HIDDEN + 4 * RANKS) for count in (1, 2, 2, 2)]


@with_a_few
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(("mode", "most"), [("expert", None), ("all_to_all", 48)])
def test_a_steady_call_on_a_gpu_reads_nothing(mode, most):
    layer, placement = make_layer(), [list(range(RANKS)), 0, 0, LAST, 0]
    sharded = layer.shard(mode=mode, placement=placement, max_tokens_per_rank=most)
    sharded(tokens(mode, 2 if most else 9))
    x = tokens(mode)
    patches = contextlib.ExitStack()

    def refuse_reads():
        for name in ("numpy", "item", "tolist", "cpu", "__bool__", "__int__", "__array__"):
            patches.enter_context(mock.patch.object(paddle.Tensor, name, side_effect=OSError(name)))

    def exchange_with_reads(**arguments):
        patches.close()
        alltoall_single(**arguments)
        refuse_reads()

    dist.alltoall_single.side_effect = exchange_with_reads
    with patches:
        refuse_reads()
        output = sharded(x)
    assert_rows_close(array(output), array(layer(x)))


def other_tokens(x, difference):
    x = array(x)
    if difference == "one bit":
        x.view(np.uint16)[-1, -1] ^= 1
    changed = {"fewer": x[1:], "none": x[:0], "3-D": x[None], "order": x[::-1], "sign": -x}
    return tensor(changed.get(difference, x).copy())


@with_a_few
@pytest.mark.parametrize("last_count", [3, 5], ids=["steady", "new shape"])
@pytest.mark.parametrize("difference", ["fewer", "none", "3-D", "order", "sign", "one bit"])
def test_ranks_that_disagree_about_the_tokens(last_count, difference):
    layer, x = make_layer(), tokens("expert", 3)
    sharded = layer.shard(mode="tensor" if difference == "fewer" else "expert")
    sharded(tokens("expert", last_count))
    is_shape = difference in ("fewer", "none", "3-D")
    message = r"shape: rank 0 has \[3, 128\]" if is_shape else "values"
    with pytest.raises(ValueError, match=f"the ranks disagree about x's {message}"):
        sharded(other_tokens(x, difference) if RANK == LAST else x)
    assert_agree(sharded, layer, x)


@with_a_few
def test_without_the_check_a_call_is_one_bare_sum():
    layer = make_layer()
    sharded = layer.shard()
    sharded(tokens("expert"))
    sharded.check_ranks = False
    with traffic() as log:
        assert_agree(sharded, layer, tokens("expert", 3))
        with pytest.raises(ValueError, match="127"):
            sharded(tokens("expert")[:, 1:])
    assert log == [("all_reduce", 3 * 4 * HIDDEN)]


@with_a_few
@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("most", "mistake"),
    [
        *((None, mistake) for mistake in ("fewer", "one bit", "narrow", "shard", "option")),
        *((3, mistake) for mistake in ("too many", "narrow", "shard", "option")),
    ],
)
def test_on_a_gpu_a_rank_that_breaks_step_gives_the_others_nan(most, mistake):
    layer, x = make_layer(), tokens("expert", 3)
    sharded = layer.shard(mode="all_to_all" if most else "expert", max_tokens_per_rank=most)
    sharded(x)
    if RANK != LAST:
        assert np.isnan(array(sharded(x))).all()
    elif mistake == "one bit":
        assert np.isnan(array(sharded(other_tokens(x, mistake)))).all()
    else:
        wrong = {"fewer": x[1:], "narrow": x[:, 1:], "too many": tokens("expert", 4)}
        message = {"narrow": "127", "too many": "max_tokens"}.get(mistake, "the ranks disagree")
        if mistake == "option":
            sharded.renormalize = False
        with pytest.raises(ValueError, match=message):
            layer.shard() if mistake == "shard" else sharded(wrong.get(mistake, x))
        sharded.renormalize = True
    assert_agree(sharded, layer, x)


@with_a_few
@each_path
@pytest.mark.parametrize("is_steady", [False, True])
def test_ranks_that_are_out_of_step(mode, most, is_steady):
    layer, x = make_layer(), tokens("expert")
    sharded = layer.shard(mode=mode, max_tokens_per_rank=most)
    other = make_layer(seed=1).shard(mode=mode, max_tokens_per_rank=most)
    sharded(x) if is_steady else agreement._last_openings.clear()
    with pytest.raises(ValueError, match="disagree about what to do"):
        layer.shard() if RANK == LAST else sharded(x)
    with pytest.raises(ValueError, match="disagree about the router's weights"):
        other(x) if RANK == LAST else sharded(x)
    assert_agree(sharded, layer, x)


@with_a_few
@each_path
def test_ranks_are_compared_again_after_a_load(mode, most):
    layer, x = make_layer(), tokens(mode)
    sharded = layer.shard(mode=mode, max_tokens_per_rank=most)
    own, other = (make_layer(seed=seed).shard(mode=mode).state_dict() for seed in (0, 1))
    sharded(x)
    if RANK == LAST:
        sharded.set_state_dict(other)
    with pytest.raises(ValueError, match="disagree about the router's weights"):
        sharded(x)
    if RANK == LAST:
        sharded.set_state_dict(own)
    assert_agree(sharded, layer, x)


@with_a_few
@each_path
@pytest.mark.parametrize("mistake", ["x", "topk_idx", "shard"])
def test_a_mistake_on_one_rank_raises_on_all_and_the_next_call_works(mode, most, mistake):
    layer = make_layer()
    sharded = layer.shard(mode=mode, max_tokens_per_rank=most)
    mistaken, x, ids = copy.deepcopy(sharded), array(tokens("expert", 1)), [0, 1]
    mistaken(tensor(x))
    if RANK == 0 and mistake == "x":
        x = x[:, 1:]
    if RANK == 0 and mistake == "topk_idx":
        ids = [0, EXPERTS]
    if RANK == 0 and mistake == "shard":
        mistaken.share_rank.set_value(ints([1]))
    message = {"x": "127", "topk_idx": "topk_idx", "shard": "the shard of rank 1"}[mistake]
    error, origin = (ValueError, "") if RANK == 0 else (RuntimeError, "rank 0 could not call.*")
    with pytest.raises(error, match=origin + message):
        mistaken(tensor(x), topk_idx=tensor(ints([ids])), topk_weight=paddle.ones([1, 2]))
    assert_agree(sharded, layer, tokens(mode))


def test_the_most_tokens_a_rank():
    layer = make_layer(128, shared_intermediate_size=0)
    sharded = layer.shard(mode="all_to_all", max_tokens_per_rank=4)
    assert_agree(sharded, layer, tokens("expert", 4))
    with pytest.raises(
        ValueError if RANK == LAST else RuntimeError, match="5 tokens, but max_tokens_per_rank is 4"
    ):
        sharded(tokens("expert", 5 if RANK == LAST else 1))
    assert sharded.quantize("weight_only_int8").max_tokens_per_rank == 4
    for most in (None, 100):
        sharded.max_tokens_per_rank = most
        assert_agree(sharded, layer, tokens("all_to_all", 50))
    if RANKS > 1:
        sharded.max_tokens_per_rank = 100 + RANK
        with pytest.raises(ValueError, match="disagree about max_tokens_per_rank: rank 0 has 100"):
            sharded(tokens("expert"))


@pytest.mark.parametrize(
    ("mode", "most", "error"),
    [("expert", 4, ValueError), ("all_to_all", 0, ValueError), ("all_to_all", 2.0, TypeError)],
)
def test_a_wrong_most_tokens_a_rank(mode, most, error):
    with pytest.raises(error, match="max_tokens_per_rank"):
        make_layer().shard(mode=mode, max_tokens_per_rank=most)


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
