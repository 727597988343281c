"""The manual's examples give right outputs, its signatures are real, and its links work."""

import functools
import inspect
import re
from pathlib import Path

import paddle
import pytest
from support.layers import array, assert_layer_is_right
from support.models import save_model

import fastdeploy_moe
from fastdeploy_moe import reference
from fastdeploy_moe.testing import MATRIX_OPS, assert_rows_close

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def as_arrays(value):
    if isinstance(value, fastdeploy_moe.ExpertWeights):
        return fastdeploy_moe.ExpertWeights(**as_arrays(vars(value)))
    if isinstance(value, dict):
        return {name: as_arrays(item) for name, item in value.items()}
    return array(value) if isinstance(value, paddle.Tensor) else value


@pytest.fixture
def checked_calls(monkeypatch):
    """Compares each eager call of a layer, or of an op that applies experts, with the reference."""
    calls = []

    def check(owner, name, assert_right):
        function = getattr(owner, name)

        @paddle.jit.not_to_static
        @functools.wraps(function)
        def checked(*arguments, **keywords):
            output = function(*arguments, **keywords)
            if paddle.in_dynamic_mode():
                assert_right(output, *arguments, **keywords)
                calls.append(name)
            return output

        checked.__signature__ = inspect.signature(function)  # where to_static looks for it
        monkeypatch.setattr(owner, name, checked)

    def assert_op(op, output, *arguments, **keywords):
        expected = getattr(reference, op)(*map(as_arrays, arguments), **as_arrays(keywords))
        assert_rows_close(array(output), expected)

    def assert_layer(output, layer, x, topk_idx=None, topk_weight=None):
        if topk_idx is None:  # Otherwise the example compares a replay with the call itself.
            assert_layer_is_right(layer, x, output)

    def assert_incubate(output, x, logits, *weights, moe_topk):
        routing = reference.moe_route(array(logits), moe_topk, renormalize=True)
        expected = reference.moe_experts(array(x), *routing, *map(array, weights))
        assert_rows_close(array(output), expected)

    check(fastdeploy_moe.incubate, "fused_moe", assert_incubate)
    for op in (*MATRIX_OPS, "moe_block", "moe_expert_reduce"):
        check(fastdeploy_moe, op, functools.partial(assert_op, op))
    check(fastdeploy_moe.FusedMoE, "forward", assert_layer)
    return calls


# The page on sharding needs several processes. The tests of their subjects run these.
RUN_ELSEWHERE = ("distributed.md", "models.md", "pytorch.md")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.name not in RUN_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_examples(page, tmp_path, monkeypatch, checked_calls):
    code = "\n".join(blocks(page, "python"))
    monkeypatch.chdir(tmp_path)
    # A small model in a folder of the same name spares the download.
    for model_id in re.findall(r'from_pretrained\("([^"]+)"', code):
        save_model(tmp_path / model_id, "granitemoe", intermediate_size=64)
    exec(compile(code, page.name, "exec"), {})
    assert checked_calls


def test_signatures():
    text = " ".join(" ".join(block for page in PAGES for block in blocks(page, "text")).split())
    for module in (fastdeploy_moe, fastdeploy_moe.incubate):
        for name in set(module.__all__) - {"distributed", "incubate", "library_path"}:
            signature = inspect.signature(getattr(module, name))
            bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
            assert name + str(inspect.Signature(bare)).replace("'", '"') in text


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
