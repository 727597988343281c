"""`convert` on models of transformers, against the same models as they were."""

import copy
import io
import re
from pathlib import Path

import pytest
import torch
from support.tiny_models import HIDDEN, MODEL_TYPES, tiny_model

from fastdeploy_moe import convert
from fastdeploy_moe.reference import row_errors

transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.backends("dlpack-cpu"), pytest.mark.usefixtures("backend")]
on_both_devices = pytest.mark.backends("dlpack-cpu", "dlpack-cuda")

DOCS = Path(__file__).parents[2] / "docs"
PROMPT = torch.tensor([[5, 17, 99, 3, 42, 8, 64]])


def manual_table():
    """For each model type, the first cell of its row."""
    page = (DOCS / "models.md").read_text("utf-8")
    rows = re.findall(r"^\| ([^|]+) \| (\d+) \| ([^|]+) \|$", page, re.M)
    assert all(len(types.split(", ")) == int(count) for _, count, types in rows)
    return {name: verdict for verdict, _, types in rows for name in types.split(", ")}


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


def logits(model):
    torch.manual_seed(0)  # a diffusion model starts from noise
    model = getattr(model, "thinker", model)
    return model(input_ids=PROMPT.to(model.device)).logits[0]


def worst_row(actual, expected):
    return row_errors(*(y.detach().double().cpu().numpy() for y in (actual, expected))).max()


def large_inputs(module):
    """Tokens that reach every clamp, and their routing."""
    hidden = module.down_proj.shape[2 if module.is_transposed else 1]
    torch.manual_seed(0)
    weights, ids = torch.rand(12, len(module.down_proj)).topk(3)
    return torch.randn(12, hidden) * torch.logspace(-1, 2, 12)[:, None], ids, weights


def test_the_manual_lists_every_type():
    assert sorted(manual_table()) == sorted(MODEL_TYPES)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_type_is_right_or_refused_as_the_manual_says(model_type):
    model, verdict = tiny_model(model_type), manual_table()[model_type]
    if verdict.startswith("refused"):
        with pytest.raises(ValueError, match=f"'{model_type}'.*experts interface"):
            convert(model)
        return

    def results():
        return [logits(model), *(module(*large_inputs(module)) for module in experts_of(model))]

    model.config._experts_implementation = "eager"
    expected = results()
    assert convert(model) is model
    for module in experts_of(model):
        assert module.config._experts_implementation == "fastdeploy_moe"
        assert f"`{module.fastdeploy_moe.activation.name}`" in verdict
    for actual, wanted in zip(results(), expected, strict=True):
        assert worst_row(actual, wanted) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "changes", "activation"),
    [
        ("qwen3_moe", {"hidden_act": "gelu"}, "geglu"),
        ("step3p7", {"swiglu_limits": [0, 2.5]}, "swiglu_output_limit"),
        ("minimax_m3_vl", {"swiglu_alpha": 1.3, "swiglu_limit": 4.2}, "swigluoai"),
    ],
)
def test_other_activations_of_a_type(model_type, changes, activation):
    model = tiny_model(model_type, **changes)
    module = experts_of(model)[-1]
    expected = module(*large_inputs(module))
    convert(model)
    assert module.fastdeploy_moe.activation.name == activation
    assert worst_row(module(*large_inputs(module)), expected) < 1e-3


@on_both_devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_16_bit_experts_are_read_in_place(device, model_type, dtype):
    model = tiny_model(model_type).to(dtype)
    exact = copy.deepcopy(experts_of(model)[-1]).float()
    module = experts_of(convert(model.to(device)))[-1]
    x, ids, weights = large_inputs(exact)
    x, weights = (x / 10).to(dtype), weights.to(dtype)
    for _ in range(2):
        actual = module(x.to(device), ids.to(device), weights.to(device))
        assert actual.dtype == dtype
        assert worst_row(actual, exact(x.float(), ids, weights.float())) < 0.01
        for experts in (module, exact):
            experts.down_proj.neg_()


def test_state_saving_and_generation_are_as_before(tmp_path):
    model = tiny_model("qwen3_moe")
    model.generation_config.eos_token_id = None

    def observe(folder):
        model.save_pretrained(folder)
        return (
            {name: tensor.data_ptr() for name, tensor in model.state_dict().items()},
            {file.name: file.read_bytes() for file in folder.iterdir()},
            model.generate(PROMPT, max_new_tokens=8, do_sample=False).tolist(),
        )

    before, random_state = observe(tmp_path / "before"), torch.get_rng_state()
    convert(convert(model))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert observe(tmp_path / "after") == before


def test_copies_casts_and_twins_of_a_converted_model():
    model = tiny_model("mixtral")
    twin = type(model)(model.config).eval()  # shares the config
    twin.load_state_dict(model.state_dict())
    expected = logits(model)
    torch.save(convert(model), file := io.BytesIO())
    file.seek(0)
    recast = copy.deepcopy(model).double().float()
    for other in (twin, torch.load(file, weights_only=False), recast):
        assert worst_row(logits(other), expected) < 1e-5
    model.set_experts_implementation("eager")
    assert worst_row(logits(model.double()), expected) < 1e-5  # which the ops would refuse


def test_weights_that_arrive_later():
    model = tiny_model("mixtral")
    empty = convert(copy.deepcopy(model).to("meta"))
    empty.load_state_dict(model.state_dict(), assign=True)
    inputs = large_inputs(experts_of(model)[0])
    assert worst_row(experts_of(empty)[0](*inputs), experts_of(model)[0](*inputs)) < 1e-5


def test_autocast_may_hand_over_another_dtype():
    module = experts_of(model := tiny_model("mixtral"))[0]
    x, ids, weights = large_inputs(module)
    x, weights = x.bfloat16(), weights.bfloat16()
    expected = module(x.float(), ids, weights.float())
    convert(model)
    with torch.autocast("cpu"):
        actual = module(x, ids, weights)
    assert (actual.dtype, worst_row(actual, expected) < 0.01) == (torch.bfloat16, True)


def test_a_rank_skips_the_experts_of_other_ranks():
    module = experts_of(tiny_model("mixtral", num_local_experts=2, num_experts_per_tok=2))[0]
    module._is_expert_parallel = True
    inputs = torch.randn(2, HIDDEN), torch.tensor([[2, 1, 2, 0], [2, 2, 1, 2]]), torch.rand(2, 4)
    expected = module(*inputs)
    assert worst_row(convert(module)(*inputs), expected) < 1e-5


def other_gate(module):
    module._apply_gate = lambda hidden: hidden.chunk(2, -1)[0].tanh() * hidden.chunk(2, -1)[1]


def other_forward(module):
    module.forward = lambda *inputs: 2 * type(module).forward(module, *inputs)


def learned_activation(module):
    module.act_fn = torch.nn.PReLU()


def strided_weights(module):
    module.down_proj.data = module.down_proj.repeat(1, 1, 2)[..., ::2]


def float8_weights(module):
    module.to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (other_gate, "activation behaves like none"),
        (other_forward, "output is 50% off"),
        (learned_activation, "learned parameters: act_fn.weight"),
        (strided_weights, "must be contiguous"),
        (float8_weights, "unquantised.*float8_e4m3fn"),
    ],
)
def test_one_block_that_cannot_be_reproduced_leaves_all_as_they_were(spoil, reason):
    model = tiny_model("mixtral")
    first, last = experts_of(model)
    spoil(last)
    before = dict(vars(first)), copy.deepcopy(vars(model.config))
    with pytest.raises(ValueError, match=rf"'mixtral'.*layers\.1\.mlp\.experts.*{reason}"):
        convert(model)
    assert (vars(first), vars(model.config)) == before


def test_what_is_no_moe_model():
    with pytest.raises(ValueError, match="Linear cannot be converted"):
        convert(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match="but is str"):
        convert("ibm-granite/granite-3.1-1b-a400m-instruct")


@on_both_devices
def test_a_converted_model_compiles_whole(device):
    model = convert(tiny_model("gpt_oss").to(device, torch.bfloat16))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(logits(compiled), logits(model))


@pytest.mark.parametrize("page", ["models.md", "pytorch.md"])
def test_the_examples_in_the_manual(page, tmp_path, monkeypatch):
    (code,) = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.M | re.S)
    monkeypatch.chdir(tmp_path)
    for model_id in re.findall(r'"(ibm-granite/.+?)"', code):  # a folder spares the download
        tiny_model("granitemoe").save_pretrained(model_id)
    exec(code, {})
