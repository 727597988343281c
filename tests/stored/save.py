"""Stores what a user of one release could have stored, for later releases to open.

PYTHONPATH=<that release, built>:tests python tests/stored/save.py tests/stored/<release>.tar.xz

An archive is never made again. Each item NAME has the files that apply of NAME.pdparams,
NAME.pickle, NAME.graph.* and NAME.case, which holds options, inputs and outputs as plain data.
"""

import os
import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle.static import InputSpec
from support.ranks import run_ranks

import fastdeploy_moe as moe

HIDDEN, EXPERTS = 128, 4
PLAIN = {"hidden_size": HIDDEN, "moe_intermediate_size": 128, "num_experts": EXPERTS, "top_k": 2}
FULL = PLAIN | {
    "scoring": "sigmoid",
    "use_correction_bias": True,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "shared_intermediate_size": 128,
    "with_bias": True,
}
# name: (options, quant_method, group_size)
LAYERS = {
    "bfloat16": (FULL, "none", -1),
    "float16": (PLAIN | {"dtype": "float16", "renormalize": False}, "none", -1),
    "float32": (FULL | {"dtype": "float32", "activation": "swigluoai"}, "none", -1),
    **{
        f"int{bits}_{'channel' if group < 0 else group}": (FULL, f"weight_only_int{bits}", group)
        for bits in (8, 4)
        for group in (-1, 64, 128)
    },
    "int8_float16": (PLAIN | {"dtype": "float16"}, "weight_only_int8", -1),
    "fp8": (FULL, "block_wise_fp8", -1),
    "fp8_plain": (PLAIN, "block_wise_fp8", -1),
}
# name: (layer, mode, placement), each on two ranks
SHARDS = {
    "expert": ("bfloat16", "expert", None),
    "tensor": ("int4_64", "tensor", None),
    "all_to_all": ("fp8", "all_to_all", [1, 0, 0, 1]),
}


def values(shape, dtype, scale=1.0, seed=0):
    """They repeat with a prime period, so that the archive is small."""
    period = np.random.default_rng(seed).standard_normal(509) * scale
    return paddle.to_tensor(np.resize(period, shape).astype(np.float32)).astype(dtype)


def plain(tensor):
    return (tensor.astype("float32") if paddle.is_floating_point(tensor) else tensor).numpy()


def make_layer(name):
    options, quant_method, group_size = LAYERS[name]
    layer = moe.FusedMoE(**options)
    for seed, weight in enumerate(layer.parameters(), 1):
        weight.set_value(values(weight.shape, weight.dtype, 0.09, seed))
    return layer if quant_method == "none" else layer.quantize(quant_method, group_size=group_size)


def save_layer(path, layer, source, **more):
    options, quant_method, group_size = LAYERS[source]
    x = values([7, HIDDEN], options.get("dtype", "bfloat16"))
    case = {"options": options, "quant_method": quant_method, "group_size": group_size}
    case |= {"x": plain(x), "y": plain(layer(x)), **more}
    Path(f"{path}.case").write_bytes(pickle.dumps(case))
    Path(f"{path}.pickle").write_bytes(pickle.dumps(layer))
    paddle.save(layer.state_dict(), f"{path}.pdparams")
    return x


def other_ops(x, logits, up_gate, down):
    """The six registered ops that a layer's graph does not have."""
    rows, sums, places, weights, ids, _ = moe.moe_expert_dispatch(x, logits, None, None, 2)
    y = moe.moe_expert_reduce(moe.moe_expert_ffn(rows, sums, up_gate, down), weights, places, ids)
    scores = paddle.nn.functional.sigmoid(logits)
    return [
        y,
        *moe.moe_topk_select(logits, None, 2, True, False),
        *moe.noaux_tc(scores, scores, 2, 1, 2, True, 2.5),
        *moe.moe_align_block_size(ids, EXPERTS, 4),
    ]


def save_other_ops(path):
    shapes = [[7, 16], [7, EXPERTS], [EXPERTS, 16, 16], [EXPERTS, 8, 16]]
    inputs = [values(shape, "float32", seed=seed) for seed, shape in enumerate(shapes)]
    specs = [InputSpec([-1, 16]), InputSpec([-1, EXPERTS]), *map(InputSpec, shapes[2:])]
    paddle.jit.save(paddle.jit.to_static(other_ops, specs, full_graph=True), f"{path}.graph")
    case = {"inputs": [*map(plain, inputs)], "outputs": [*map(plain, other_ops(*inputs))]}
    Path(f"{path}.case").write_bytes(pickle.dumps(case))


def save_shards(folder):
    paddle.distributed.init_parallel_env()
    for name, (source, mode, placement) in SHARDS.items():
        shard = make_layer(source).shard(mode=mode, placement=placement)
        path = folder / f"{name}_rank{paddle.distributed.get_rank()}"
        save_layer(path, shard, source, mode=mode, placement=placement)
    paddle.distributed.barrier()


def run_two_ranks(folder):
    with tempfile.TemporaryDirectory() as logs:  # apart, or they would be archived
        codes, outputs = run_ranks(2, [__file__, folder], Path(logs))
    assert codes == [0, 0], outputs


def save_everything(folder):
    for name in LAYERS:
        layer = make_layer(name)
        x = save_layer(folder / name, layer, name)
        spec = InputSpec([-1, HIDDEN], x.dtype)
        paddle.jit.save(layer, str(folder / f"{name}.graph"), input_spec=[spec])
    save_other_ops(folder / "other_ops")
    run_two_ranks(folder)


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


if __name__ == "__main__":
    paddle.set_device("cpu")
    if "PADDLE_TRAINER_ID" in os.environ:
        save_shards(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "w:xz") as archive:
            save_everything(Path(folder))
            for file in sorted(Path(folder).iterdir()):
                archive.add(file, file.name, filter=anonymous)
