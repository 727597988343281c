"""Loading the plug-in, graphs, and what the log says."""

import sys
from types import SimpleNamespace

import paddle
import pytest
from paddle.jit import sot
from support import fastdeploy
from support.checks import assert_rows_close
from support.fastdeploy import FP8_METHODS, HIDDEN, PACKAGE, Gate, calls, expected
from support.layers import array, run_python, tokens

import fastdeploy_moe_plugin

OFF = """
import sys
before = set(sys.modules)
import fastdeploy_moe_plugin
fastdeploy_moe_plugin.register()
print(*set(sys.modules) - before - {"os"})
"""


@pytest.mark.parametrize("variables", [{}, {"FASTDEPLOY_MOE_PLUGIN": "0"}])
def test_when_it_is_off_it_imports_nothing(variables, tmp_path):
    assert run_python("-c", OFF, cwd=tmp_path, **variables).stdout == "fastdeploy_moe_plugin\n"


def test_registering_twice_wraps_once(release):
    method = release()().quant_method
    fastdeploy_moe_plugin.register()
    assert method.apply_tp.__wrapped__ is fastdeploy.current_apply_tp


def test_a_release_whose_files_have_moved(release, caplog):
    fastdeploy_moe_plugin.register()
    assert "cannot import FastDeploy's moe.py" in caplog.text


def lines(caplog):
    return [message.split(" (")[0].removeprefix("fastdeploy_moe ") for message in caplog.messages]


def test_the_log_has_one_line_for_each_run_of_layers(release, caplog):
    def apply_tp(self, layer, x, gate):
        output = fastdeploy.block(self, layer, x, gate(x))
        return -output if layer.layer_idx in (5, 6) else output

    build, gate = release(apply_tp=apply_tp), Gate()
    layers = [build(FP8_METHODS[0], layer_idx=index) for index in range(3, 8)]
    for count in (5, 5, 70):
        for layer in layers:
            layer(tokens(count, HIDDEN), gate)
    subject = "DeepGemmFusedMoeMethod.apply_tp [block_wise_fp8, bfloat16]"
    assert lines(caplog) == [
        f"serves {subject} from layer 3 on",
        f"leaves {subject} to FastDeploy from layer 5 on: its result differs from ours",
        f"serves {subject} from layer 7 on",
    ]


STATIC = SimpleNamespace(graph_opt_config=SimpleNamespace(graph_opt_level=1))


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("MarlinMethod", {}, "the plug-in does not replace this method"),
        (FP8_METHODS[0], {"ep_size": 2}, "under expert parallelism it has no separate FFN"),
        ("w16a16", {"ep_size": 2}, "FD_USE_PHI_MOE_PERMUTE is set"),
        ("w16a16", {"fd_config": STATIC}, "only eager calls are served"),
    ],
)
def test_layers_out_of_reach_are_logged_as_they_are_built(
    release, caplog, monkeypatch, kind, options, reason
):
    envs = SimpleNamespace(FD_USE_PHI_MOE_PERMUTE=True)
    monkeypatch.setitem(sys.modules, "fastdeploy.envs", envs)
    build = release()
    for index in range(3):
        build(kind, layer_idx=index, **options)
    assert [line.split(" to FastDeploy ")[1] for line in lines(caplog)] == [
        f"from layer 0 on: {reason}"
    ]


@pytest.mark.parametrize(
    ("kind", "attributes", "reason"),
    [
        ("w4a8", {}, "there are no kernels for w4a8"),
        (FP8_METHODS[1], {"down_proj_weight_scale_inv": paddle.ones([8, 128, 1])}, "must have"),
    ],
)
def test_other_formats(release, caplog, kind, attributes, reason):
    layer = release()(kind)
    vars(layer).update(attributes)
    for _ in range(2):
        calls.clear()
        layer(tokens(5, HIDDEN), Gate())
    assert calls == {"block": 1, "ffn": 1}
    assert reason in caplog.messages[0]


def test_nothing_is_probed_while_a_graph_is_captured(release, caplog, monkeypatch):
    layer, x, gate = release()(), tokens(5, HIDDEN), Gate()

    def captured():
        calls.clear()
        with monkeypatch.context() as patch:
            patch.setattr(paddle.base.core, "is_cuda_graph_capturing", lambda: True)
            assert_rows_close(array(layer(x, gate)), expected(layer, x, gate))
        return calls

    assert captured() == {"block": 1, "ffn": 1}
    assert "a graph was captured" in caplog.text
    layer(x, gate)
    assert captured() == {}


def test_a_static_graph_keeps_fastdeploys_method_and_has_no_break(release):
    release(apply_tp=lambda self, layer, x, gate: x * 2 + 1)
    method = sys.modules[f"{PACKAGE}.fused_moe_cutlass_backend"].CutlassMoEMethod()

    def model(x):
        return method.apply_tp(None, x - 1, None) * 3

    with sot.utils.min_graph_size_guard(0):
        output = sot.symbolic_translate(sot.psdb.check_no_breakgraph(model))(paddle.ones([2, 4]))
    assert output.tolist() == [[3] * 4] * 2
