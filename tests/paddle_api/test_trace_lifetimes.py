"""A trace that failed, or was dropped, leaves nothing behind that crashes a later one."""

import gc
import weakref

import paddle
import pytest
from support.layers import assert_layer_is_right, make_layer, run_python, tokens


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [((3, 64), "bfloat16", ValueError), ((3, 128), "float32", TypeError)],
)
def test_no_program_can_take_the_address_of_a_failed_one(shape, dtype, error):
    layer, programs = make_layer(), []

    @paddle.jit.not_to_static
    def note_program():
        programs.append(weakref.ref(paddle.static.default_main_program()))

    def model(x):
        note_program()
        return layer(x)

    with pytest.raises(error):
        paddle.jit.to_static(model, full_graph=True)(tokens(*shape, dtype=dtype))
    gc.collect()
    assert programs[0]() is not None
    x = tokens(3, 128)
    assert_layer_is_right(layer, x, paddle.jit.to_static(model, full_graph=True)(x))


# Saving a trace's garbage stands for its reaching the oldest generation, and outliving the trace.
DROPPED_TRACES = """
import gc, numpy as np, paddle
from fastdeploy_moe import FusedMoE
paddle.set_device("cpu")
x = paddle.randn([3, 16])
gc.collect()
gc.disable()
for _ in range(60):
    layer = FusedMoE(16, 16, 4, 2, dtype="float32")
    expected = layer(x).numpy()
    np.testing.assert_array_equal(paddle.jit.to_static(layer, full_graph=True)(x).numpy(), expected)
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect(0)
    gc.set_debug(0)
    del layer
    gc.collect(1)
"""


def test_tracing_after_dropped_traces_with_gradients(tmp_path):
    process = run_python("-c", DROPPED_TRACES, cwd=tmp_path)
    assert process.returncode == 0, process.stderr[-2000:]
