"""save_pretrained, and the ways to make a layer from weights that exist."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
import safetensors.numpy
from support.checks import assert_rows_close, assert_same_bits
from support.layers import (
    EVERY_OPTION,
    LATER_OPTIONS,
    array,
    assert_layer_is_right,
    make_layer,
    needs_rounded_float16,
    parameters_of,
    run_python,
    tensor,
    tokens,
)
from support.models import save_model

from fastdeploy_moe import FusedMoE
from fastdeploy_moe.formats import FORMATS

each_format = pytest.mark.parametrize("record", FORMATS, ids=str)


def make(record, **options):
    layer = make_layer(256, 128, **EVERY_OPTION | LATER_OPTIONS | options)
    if record.is_quantized:
        return layer.quantize(**record.keywords)
    return layer


def assert_same_layer(layer, expected, dtype="bfloat16"):
    assert (layer.quant_method, layer.shared_quant_method) == (
        expected.quant_method,
        expected.shared_quant_method,
    )
    assert (layer.config, layer.group_size) == (expected.config, expected.group_size)
    held, wanted = parameters_of(layer), parameters_of(expected)
    assert held.keys() == wanted.keys()
    assert_same_bits(tuple(held[name] for name in wanted), tuple(wanted.values()))
    x = tokens(5, layer.hidden_size, dtype=dtype)
    assert_same_bits(array(layer(x)), array(expected(x)))


@each_format
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_saved_layer_comes_back_with_the_same_bits(record, dtype, tmp_path):
    layer = make(record, dtype=dtype)
    layer.top_k = np.int64(3)
    layer.save_pretrained(folder := tmp_path / "new [1]" / "é")
    assert_same_layer(FusedMoE.from_pretrained(str(folder)), layer.to(dtype=dtype), dtype)


@each_format
@needs_rounded_float16
def test_casting_and_quantising_a_saved_layer_as_it_loads(record, tmp_path):
    make(FORMATS[0], dtype="float32").save_pretrained(tmp_path)
    expected = make(FORMATS[0], dtype="float32").to(dtype="float16")
    options = {"quant_method": record.quant_method, "group_size": record.group_size}
    loaded = FusedMoE.from_pretrained(tmp_path, dtype="float16", **options)
    assert_same_layer(
        loaded, expected.quantize(**options) if record.is_quantized else expected, "float16"
    )


@pytest.mark.parametrize("method", ["weight_only_int4", "block_wise_fp8"])
def test_quantising_a_checkpoint_as_it_loads(method, tmp_path):
    save_model(tmp_path, "granitemoe", intermediate_size=64)
    loaded = FusedMoE.from_pretrained(tmp_path, 1, quant_method=method)
    assert_same_layer(loaded, FusedMoE.from_pretrained(tmp_path, 1).quantize(method))


def test_a_new_save_replaces_the_old_and_leaves_other_files(tmp_path):
    (tmp_path / "fused_moe-backup.safetensors").touch()
    make(FORMATS[0]).save_pretrained(tmp_path)
    loaded = FusedMoE.from_pretrained(tmp_path)
    (layer := loaded.quantize("weight_only_int8")).save_pretrained(tmp_path)
    assert_same_layer(FusedMoE.from_pretrained(tmp_path), layer)
    assert_same_layer(loaded, make(FORMATS[0]))
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1
    assert len(os.listdir(tmp_path)) == 3


def test_saves_at_the_same_time(tmp_path):
    layer = make(FORMATS[1])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(layer.save_pretrained, [tmp_path] * 8))
    assert_same_layer(FusedMoE.from_pretrained(tmp_path), layer)


# Files may grow to 64 KiB. Past that a write fails, and then it kills the process.
INTERRUPTED_SAVES = """
import os, resource, signal, sys
from fastdeploy_moe import FusedMoE
layer, before = FusedMoE(256, 128, 4, 1), sorted(os.listdir(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))
try:
    layer.save_pretrained(sys.argv[1])
except OSError:
    print(sorted(os.listdir(sys.argv[1])) == before, flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
layer.save_pretrained(sys.argv[1])
"""


def test_a_save_that_fails_or_is_killed_leaves_the_old_layer(tmp_path):
    (layer := make(FORMATS[1])).save_pretrained(tmp_path)
    result = run_python("-c", INTERRUPTED_SAVES, tmp_path, cwd=tmp_path)
    assert (result.stdout, result.returncode < 0) == ("True\n", True), result.stderr
    assert_same_layer(FusedMoE.from_pretrained(tmp_path), layer)
    layer.save_pretrained(tmp_path)
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d.update(format_version=2), "format_version is 2"),
        (lambda d: d.pop("dtype"), "no entry 'dtype'"),
        (lambda d: d.update(dtype="float16"), "float16"),
        (lambda d: d["options"].update(new_option=1), "new_option"),
        (lambda d: d["options"].update(moe_intermediate_size=256), "up_gate_proj.* must be"),
        (lambda d: d.update(group_size=64), "weight_scale must be.*group_size=64"),
    ],
)
def test_a_description_that_does_not_fit(change, words, tmp_path):
    make(FORMATS[1]).save_pretrained(tmp_path)
    description = json.loads((file := tmp_path / "fused_moe.json").read_text())
    change(description)
    file.write_text(json.dumps(description))
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(tmp_path)


def test_damaged_weights(tmp_path):
    (layer := make(FORMATS[1])).save_pretrained(tmp_path)
    (file,), weights = tmp_path.glob("*.safetensors"), parameters_of(layer)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut off"):
        FusedMoE.from_pretrained(tmp_path)
    safetensors.numpy.save_file({k: v for k, v in weights.items() if k != "gate_bias"}, file)
    with pytest.raises(ValueError, match="gate_bias"):
        FusedMoE.from_pretrained(tmp_path)
    weights["down_proj_weight_scale"][3, 4] = np.nan
    safetensors.numpy.save_file(weights, file)
    with pytest.raises(ValueError, match="down_proj_weight_scale has NaN"):
        FusedMoE.from_pretrained(tmp_path)


def test_loads_that_ask_for_the_wrong_thing(tmp_path):
    with pytest.raises(ValueError, match="give the decoder layer's index"):
        FusedMoE.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="not a folder"):
        FusedMoE.from_pretrained(tmp_path / "mistyped")
    make(FORMATS[1]).save_pretrained(tmp_path)
    for options, words in [
        ({"layer": 0}, "layer must be None"),
        ({"quant_method": "weight_only_int4"}, "already quantised"),
        ({"quant_method": "none"}, "already quantised"),
        ({"group_size": 64}, "needs a quant_method"),
    ]:
        with pytest.raises(ValueError, match=words):
            FusedMoE.from_pretrained(tmp_path, **options)


@each_format
def test_from_tensors_copies_nothing(record):
    source = make(record)
    tensors = {name: weight.detach() for name, weight in source.named_parameters()}
    layer = FusedMoE.from_tensors(
        **tensors, **vars(source.config), quant_method=record.quant_method
    )
    assert_same_layer(layer, source)
    assert all(getattr(layer, n).data_ptr() == t.data_ptr() for n, t in tensors.items())
    layer.to(dtype="float32")
    assert_same_layer(source, make(record))


def test_from_tensors_in_pytorchs_layout_with_a_16_bit_router(tmp_path):
    rng, x = np.random.default_rng(0), tokens(5, 128)
    shapes = [(128, 4), (4, 128, 128), (4, 128, 64)]
    router, *stored = (tensor((rng.standard_normal(s) / 8).astype("bfloat16")) for s in shapes)
    layer = FusedMoE.from_tensors(router, *(w.transpose([0, 2, 1]) for w in stored), top_k=2)
    assert layer.down_proj_weight.data_ptr() == stored[1].data_ptr()
    assert_layer_is_right(layer, x)

    layer.save_pretrained(tmp_path)
    plain = FusedMoE.from_pretrained(tmp_path)
    for derive in (lambda m: m, lambda m: m.shard(), lambda m: m.quantize("weight_only_int8")):
        assert_rows_close(array(derive(layer)(x)), array(derive(plain)(x)))
    for state in (plain.state_dict(), parameters_of(plain)):
        layer.set_state_dict(state)
        assert_rows_close(array(layer(x)), array(plain(x)))


def test_a_shared_expert_in_another_format(tmp_path):
    routed, shared = parameters_of(make(FORMATS[4])), parameters_of(make(FORMATS[-1]))
    tensors = {name: tensor((shared if "shared" in name else routed)[name]) for name in routed}
    formats = {"quant_method": "weight_only_int4", "shared_quant_method": "block_wise_fp8"}
    layer = FusedMoE.from_tensors(**tensors, **vars(make(FORMATS[0]).config), **formats)
    assert_layer_is_right(layer, tokens(3, 256))
    layer.save_pretrained(tmp_path)
    assert_same_layer(FusedMoE.from_pretrained(tmp_path), layer)
    (other := FusedMoE(**vars(layer.config), **formats)).set_state_dict(layer.state_dict())
    assert_same_layer(other, layer)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"quant_method": "none"}, ValueError, "must be .* for quant_method='none'"),
        ({"quant_method": "weight_only_int4"}, ValueError, "weight_only_int4"),
        ({"group_size": 64}, ValueError, "weight_scale must be"),
        ({"down_proj_weight_scale": None}, ValueError, "needs down_proj_weight_scale"),
        ({"hidden_size": 128}, ValueError, "hidden_size is 128, but the tensors make it 256"),
        ({"dtype": "float16"}, ValueError, "dtype is 'float16'"),
        ({"gate_bias": paddle.zeros([7])}, ValueError, r"gate_bias must be float32 \[8\]"),
        ({"gate_bias": np.zeros(8)}, TypeError, "gate_bias must be a Paddle tensor"),
        ({"gate": paddle.zeros([8])}, TypeError, "'gate'"),
    ],
)
def test_tensors_that_do_not_fit(changes, error, words):
    arguments = {**make(FORMATS[1]).state_dict(), "top_k": 2, "quant_method": "weight_only_int8"}
    with pytest.raises(error, match=words):
        FusedMoE.from_tensors(**arguments | {"shared_activation": "relu2"} | changes)
