"""The package's random problems, and the formats and activations that the tests run them in."""

import numpy as np

from fastdeploy_moe import Activation
from fastdeploy_moe.activations import FORMULAS, HALVES, INTERLEAVED, UNGATED
from fastdeploy_moe.formats import FORMATS, SCALE, VALUES
from fastdeploy_moe.testing import LAYOUTS, MATRIX_OPS, OPS, Problem  # noqa: F401
from fastdeploy_moe.testing.problems import floats, ints  # noqa: F401

BF16, FP16, FP32, FP8 = map(np.dtype, ["bfloat16", "float16", "float32", "float8_e4m3fn"])

# (quant_method, group_size) of the formats that are only weights and scales, which every op takes
# one by one. test_weight_formats.py has the others.
QUANTIZED_FORMATS = tuple(
    sorted(
        (
            (record.quant_method, min(record.group_sizes))
            for record in FORMATS
            if record.is_quantized and record.tensors.keys() == {VALUES, SCALE}
        ),
        key=lambda pair: ([record.quant_method for record in FORMATS].index(pair[0]), pair[1]),
    )
)
# One for each family of GPU kernels: each quant_method with its default group size.
KERNEL_FORMATS = tuple(
    {record.quant_method: min(record.group_sizes) for record in reversed(FORMATS)}.items()
)[::-1]
# Those whose rounding has one right answer, which the reference gives.
ROUNDED_FORMATS = tuple(pair for pair in QUANTIZED_FORMATS if pair[0] != "mxfp4")
# Each formula in each of its gate layouts. The defaults are what a name stands for, so these have
# other parameters, which are low enough for every limit and cap to matter.
ACTIVATIONS = tuple(
    Activation(name, layout=layout, **{key: value / 4 for key, value in formula.parameters.items()})
    for name, formula in FORMULAS.items()
    for layout in ((UNGATED,) if formula.layout == UNGATED else (HALVES, INTERLEAVED))
)


def low_latency_layout(arguments, slots):
    """moe_expert_ffn's arguments with `slots` rows an expert, the unused ones NaN."""
    rows = arguments["permute_input"]
    counts = np.diff(arguments["tokens_expert_prefix_sum"], prepend=0)
    padded = np.full((len(counts), slots, rows.shape[1]), np.nan, rows.dtype)
    padded[np.arange(slots) < counts[:, None]] = rows
    return arguments | {
        "permute_input": padded,
        "tokens_expert_prefix_sum": counts,
        "used_in_ep_low_latency": True,
    }
