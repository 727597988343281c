"""`convert` on the real PaddleFormers, which pins another transformers and so is often absent."""

import copy
import importlib
import importlib.util
import re
from functools import partial

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from support.paddleformers import MODELS, build, model_module, random_state

from fastdeploy_moe import convert
from fastdeploy_moe.reference import row_errors

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("paddleformers"), reason="PaddleFormers is not installed"
)

TOKENS = np.array([[3, 5, 7, 9, 11, 30], [8, 4, 4, 21, 17, 6]])
WITH_FALLBACK = ("qwen2_moe", "qwen3_moe", "glm4_moe", "deepseek_v3")
FORMS = [(name, False) for name in MODELS] + [(name, True) for name in WITH_FALLBACK]
each_form = pytest.mark.parametrize(("model_type", "fallback"), FORMS)
# Experts with one first matrix, with two, and stacked.
each_storage = pytest.mark.parametrize(
    ("model_type", "fallback"), [("qwen2_moe", False), ("deepseek_v3", False), ("glm4_moe", True)]
)


def run_ernie_on_the_cpu(block, x):
    """Its own routing and experts. Its dispatch has GPU kernels only."""
    rows = x.flatten(0, 1)
    logits = block.gate(rows)[0]
    weights, ids = block.fused_gate_logits_process_fused(logits)[0].chunk(2, axis=-1)
    if block.gate.norm_gate_logits:
        weights = weights / weights.sum(-1, keepdim=True)
    y = paddle.stack(
        [
            sum(w * block.experts[int(e)](row) for w, e in zip(*choices, strict=True))
            for row, *choices in zip(rows, weights.tolist(), ids.tolist(), strict=True)
        ]
    )
    y = y + block.shared_experts(rows) if block.shared_experts else y
    return y.reshape(x.shape), None, None, logits


@pytest.fixture(autouse=True)
def plain_models_run(monkeypatch):
    """Repairs the two blocks that PaddleFormers 1.2 cannot run on a batch here."""
    ernie, oss = (model_module(name) for name in ("ernie4_5_moe", "gpt_oss"))
    layers = importlib.import_module("paddleformers.nn.moe.moe_allgather_layer")
    # With one modality, that kernel changes no id.
    monkeypatch.setattr(layers, "expand_modality_expert_id", lambda ids, **_: ids)

    def call(block, x):
        if "forward" in vars(block):
            return paddle.nn.Layer.__call__(block, x)
        if isinstance(block, oss.GptOssMLP):
            tokens = x.reshape([-1, 1, 1, x.shape[-1]])
            return paddle.concat([block.forward(token)[0] for token in tokens]).reshape(x.shape), 0
        return run_ernie_on_the_cpu(block, x)

    monkeypatch.setattr(ernie.Ernie4_5_MoeSparseMoeBlock, "__call__", call, raising=False)
    monkeypatch.setattr(oss.GptOssMLP, "__call__", call, raising=False)
    with paddle.no_grad():
        yield


class Logits(paddle.nn.Layer):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False, return_dict=True).logits


class Output(paddle.nn.Layer):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        y = self.block(x)
        return y[0] if isinstance(y, tuple) else y


def random_tokens():
    return paddle.to_tensor(np.random.default_rng(0).normal(size=(2, 9, 64)), "float32")


def logits(model, tokens=TOKENS):
    return Logits(model)(paddle.to_tensor(tokens)).numpy()


def assert_same_logits(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def assert_same_state(model, expected):
    actual = model.state_dict()
    assert list(actual) == list(expected)
    for name, tensor in actual.items():
        np.testing.assert_array_equal(tensor.numpy(), np.array(expected[name]), name, strict=True)


def last_block(model):
    return model.model.layers[-1].mlp


def forbid_own_experts(model):
    def fail(*_):
        raise AssertionError("an expert ran in PaddleFormers")

    for layer in last_block(model).experts.sublayers(include_self=True):
        layer.register_forward_pre_hook(fail)


# PaddleFormers 1.2 cannot generate with DeepSeek, converted or not: its attention fails on a cache.
@pytest.mark.parametrize(("model_type", "fallback"), [f for f in FORMS if f[0] != "deepseek_v3"])
def test_same_tokens(model_type, fallback):
    model = build(model_type, fd_fallback=fallback)
    generate = partial(model.generate, paddle.to_tensor(TOKENS), max_new_tokens=6)
    expected = generate()[0].tolist()
    forbid_own_experts(convert(model))
    assert generate()[0].tolist() == expected


@each_form
def test_same_logits_and_state(model_type, fallback):
    model = build(model_type, fd_fallback=fallback)
    expected = logits(model)
    state = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    parameters = list(map(id, model.parameters()))

    assert convert(model) is model
    forbid_own_experts(model)
    assert_same_logits(logits(model), expected)
    assert_same_state(model, state)
    assert list(map(id, model.parameters())) == parameters


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("ernie4_5_moe", {"scoring_func": "sigmoid", "moe_norm_gate_logits": False}),
        ("ernie4_5_moe", {"moe_use_aux_free": False, "moe_num_shared_experts": 0}),
        ("qwen2_moe", {"mlp_bias": True, "hidden_act": "gelu"}),
        ("qwen3_moe", {"fuse_swiglu": True, "hidden_act": "relu", "norm_topk_prob": False}),
        ("deepseek_v3", {"mlp_bias": True, "n_group": 1, "topk_group": 1}),
    ],
)
def test_options(model_type, options):
    model = build(model_type, **options)
    expected = logits(model)
    assert_same_logits(logits(convert(model)), expected)


def test_ernie_still_returns_its_gate_logits():
    model = build("ernie4_5_moe").model
    expected = model(paddle.to_tensor(TOKENS), return_dict=True).gate_logits[-1]
    actual = convert(model)(paddle.to_tensor(TOKENS), return_dict=True).gate_logits[-1]
    assert_same_logits(actual.numpy(), expected.numpy())


@each_storage
def test_the_ops_read_the_parameters_own_memory(model_type, fallback):
    block = last_block(convert(build(model_type, fd_fallback=fallback)))
    routed, _ = block.fastdeploy_moe.weights(block)
    for stack in (routed.up_gate_proj_weight, routed.down_proj_weight):
        stack.fill_(0.25)
    assert all((weight.numpy() == 0.25).all() for weight in block.experts.parameters())


def load_arrays(model, state, _):
    model.set_state_dict(state)


def load_tensors(model, state, _):
    model.set_state_dict({name: paddle.to_tensor(array) for name, array in state.items()})


def load_by_sharing(model, state, _):
    """As PaddleFormers loads a model of over 4000 tensors."""
    from paddleformers.transformers.model_utils import faster_set_state_dict

    faster_set_state_dict(model, {name: paddle.to_tensor(array) for name, array in state.items()})


def load_distributed(model, state, folder):
    paddle.distributed.save_state_dict({k: paddle.to_tensor(v) for k, v in state.items()}, folder)
    targets = model.state_dict()
    paddle.distributed.load_state_dict({name: targets[name] for name in state}, folder)


@each_storage
@pytest.mark.parametrize("load", [load_arrays, load_tensors, load_by_sharing, load_distributed])
def test_loading_takes_effect(model_type, fallback, load, tmp_path):
    model, other = (build(model_type, seed, fd_fallback=fallback) for seed in (0, 1))
    logits(convert(model))
    load(model, random_state(model, 1), str(tmp_path))
    assert_same_logits(logits(model), logits(other))
    assert_same_state(model, other.state_dict())


@each_storage
@pytest.mark.parametrize("load", [load_arrays, load_tensors])
def test_loading_reaches_a_traced_graph(model_type, fallback, load):
    model, other = (build(model_type, seed, fd_fallback=fallback) for seed in (0, 1))
    x = random_tokens()
    traced = paddle.jit.to_static(Output(last_block(convert(model))), full_graph=True)
    traced(x)
    load(model, random_state(model, 1), None)
    assert_same_logits(traced(x).numpy(), Output(last_block(other))(x).numpy())


@pytest.mark.parametrize("model_type", ["qwen3_moe", "deepseek_v3"])
def test_a_replaced_weight_or_option_takes_effect(model_type):
    models = convert(build(model_type)), build(model_type)
    for block in map(last_block, models):
        block.experts[2].down_proj.weight = copy.deepcopy(block.experts[5].down_proj.weight)
        block.top_k = block.gate.top_k = 4
    assert_same_logits(*map(logits, models))


@each_storage
def test_copies_are_independent_and_converting_twice_is_harmless(model_type, fallback):
    model = convert(convert(build(model_type, fd_fallback=fallback)))
    twin = copy.deepcopy(model)
    twin.set_state_dict(random_state(twin, 1))
    for seed, converted in enumerate((model, twin)):
        forbid_own_experts(converted)
        assert_same_logits(logits(converted), logits(build(model_type, seed, fd_fallback=fallback)))


@each_form
@pytest.mark.parametrize("cast", ["experts", "block before", "block after"])
def test_bfloat16(model_type, fallback, cast):
    block = last_block(build(model_type, fd_fallback=fallback))
    x = random_tokens().astype("bfloat16")
    expected = Output(block)(x.astype("float32")).numpy()
    if cast == "block after":
        convert(block).to(dtype="bfloat16")
    else:
        (block.experts if cast == "experts" else block).to(dtype="bfloat16")
        convert(block)
    x = x.astype("float32") if cast == "experts" else x
    y = Output(block)(x)
    assert y.dtype == x.dtype
    assert 1e-4 < row_errors(y.astype("float32").numpy(), expected).max() < 0.01


@each_form
def test_plain_paddleformers_loads_what_is_saved(model_type, fallback, tmp_path):
    model, plain = (build(model_type, fd_fallback=fallback) for _ in range(2))
    # The default format fails for that form, converted or not.
    is_broken = (model_type, fallback) == ("deepseek_v3", True)
    saving = {"save_checkpoint_format": "sharding_io", "save_to_hf": False} if is_broken else {}
    loading = {"load_checkpoint_format": "sharding_io", "convert_from_hf": False} if saving else {}
    convert(model).save_pretrained(str(tmp_path), **saving)
    loaded = type(model).from_pretrained(
        str(tmp_path), config=plain.config, dtype="float32", **loading
    )
    assert_same_state(loaded, plain.state_dict())
    assert_same_logits(logits(model), logits(plain))


@each_form
def test_export(model_type, fallback, tmp_path):
    model, path = build(model_type, fd_fallback=fallback), str(tmp_path / "model")
    is_fixed = model_type in ("deepseek_v3", "gpt_oss")  # their attention needs a fixed shape
    batches = [TOKENS] if is_fixed else [TOKENS, TOKENS[:1, :3]]
    spec = InputSpec(TOKENS.shape if is_fixed else [None, None], "int64")
    expected = [logits(model, tokens) for tokens in batches]
    paddle.jit.save(Logits(convert(model)), path, [spec])
    loaded = paddle.jit.load(path)
    for tokens, wanted in zip(batches, expected, strict=True):
        assert_same_logits(loaded(paddle.to_tensor(tokens)).numpy(), wanted)
    assert_same_logits(logits(model), expected[0])
    weights = sum(tensor.numpy().nbytes for tensor in model.state_dict().values())
    assert (tmp_path / "model.pdiparams").stat().st_size < 1.05 * weights


def test_a_model_can_be_cast_and_exported_again(tmp_path):
    block, spec = last_block(build("deepseek_v3")), [InputSpec([None, None, 64])]
    layer, x = convert(Output(block)), random_tokens()
    names = list(layer.state_dict())
    for dtype in ("float32", "bfloat16"):
        block.experts.to(dtype=dtype)
        paddle.jit.save(layer, str(tmp_path / dtype), spec)  # with no eager call since the cast
        assert_same_logits(paddle.jit.load(str(tmp_path / dtype))(x).numpy(), layer(x).numpy())
    sizes = [(tmp_path / f"{name}.pdiparams").stat().st_size for name in ("float32", "bfloat16")]
    assert sizes[1] < 0.7 * sizes[0]
    assert list(layer.state_dict()) == names


@each_storage
def test_to_static_in_its_default_mode(model_type, fallback):
    block = Output(last_block(build(model_type, fd_fallback=fallback)))
    x = random_tokens()
    expected = block(x).numpy()
    traced = paddle.jit.to_static(convert(block))
    for _ in range(2):
        assert_same_logits(traced(x).numpy(), expected)


def test_backward_is_refused():
    model = convert(build("qwen3_moe"))
    with paddle.enable_grad(), pytest.raises(NotImplementedError):
        Logits(model)(paddle.to_tensor(TOKENS)).sum().backward()


def halve_output(block):
    class Halved(type(block)):
        def forward(self, x):
            return super().forward(x)[0] / 2, None

    block.__class__ = Halved


def add_lora(block):
    from paddleformers.peft.lora import LoRALinear

    block.experts[3].down_proj = LoRALinear(24, 64, r=2)


def make_unknown(block):
    block.__class__ = type("NewBlock", (paddle.nn.Layer,), {})


@pytest.mark.parametrize(
    ("model_type", "options", "spoil", "reason"),
    [
        ("qwen3_moe", {"hidden_act": "tanh"}, None, "activation behaves like none"),
        ("glm4_moe", {"hidden_act": "relu", "fd_fallback": True}, None, "behaves like none"),
        ("ernie4_5_moe", {"moe_capacity": [8, 2, 8]}, None, "may drop tokens"),
        ("ernie4_5_moe", {"moe_group_experts": True}, None, "moe_group_experts"),
        ("ernie4_5_moe", {}, halve_output, "overrides ERNIE's forward"),
        ("qwen2_moe", {}, halve_output, "differ by 100.0%"),
        ("qwen3_moe", {}, add_lora, "down_proj must be a Linear, but is a LoRALinear"),
        ("qwen3_moe", {}, make_unknown, "none of PaddleFormers'"),
        ("qwen3_moe", {}, lambda b: b.experts[1].bfloat16(), "differ in shape, dtype"),
        ("qwen3_moe", {}, lambda b: b.experts.to(dtype="float64"), "float64"),
        ("qwen3_moe", {}, lambda b: b.gate.register_forward_post_hook(print), "gate has a hook"),
        ("qwen3_moe", {}, lambda b: setattr(b, "sequence_parallel", True), "sequence parallel"),
        ("qwen3_moe", {}, lambda b: setattr(b, "forward", print), "has been replaced"),
        ("qwen3_moe", {}, lambda b: b.experts.__setitem__(1, None), "other ranks"),
        ("qwen3_moe", {}, lambda b: setattr(b.experts[1], "act_fn", paddle.nn.Tanh()), "differ in"),
    ],
)
def test_a_refusal_changes_nothing(model_type, options, spoil, reason):
    model = build(model_type, **options)
    if spoil:
        spoil(last_block(model))

    def snapshot():
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        return addresses, [list(vars(layer)) for layer in model.sublayers()]

    before = snapshot()
    with pytest.raises(
        ValueError, match=rf"because of model\.layers\.\d\.mlp.*{re.escape(reason)}"
    ):
        convert(model)
    assert snapshot() == before


def test_a_dense_model_is_refused():
    with pytest.raises(ValueError, match="none of its layers has a sublayer called experts"):
        convert(build("glm4_moe", first_k_dense_replace=2))
