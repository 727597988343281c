"""Times a block of random weights for several numbers of tokens, beside the device's floor."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Mapping
from typing import Any

from .._bindings import last_kernel_choice
from ..benchmark.limits import measure_rates
from ..benchmark.tables import print_header, print_row, shown
from ..benchmark.timing import microseconds
from ..benchmark.workload import Batch, Workload
from ..checkpoints import Block
from ..config import DTYPES, LayerConfig, LayerFormats
from ..formats import FORMATS, UNQUANTIZED, WeightFormat, weight_format
from ..testing import Device, PaddleDevice, Problem, TorchDevice

SUMMARY = "time a block over the number of tokens, beside this device's floor"
_DEVICES: Mapping[str, type[Device]] = {"paddle": PaddleDevice, "torch": TorchDevice}
_TOKENS = (1, 4, 8, 64, 512)
_ROUTING = ("scoring", "n_group", "topk_group", "group_score", "renormalize")


def _sizes(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise argparse.ArgumentTypeError(f"must be positive numbers with commas, but is {text}")
    return [*map(int, parts)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help="a folder or a Hugging Face id")
    source.add_argument("--shape", type=_sizes, metavar="H,I,E,k")
    parser.add_argument("--layer", type=int, help="which decoder layer of --model (default: 0)")
    parser.add_argument(
        "--tokens", type=_sizes, metavar="T,...", help="default: 1,4,8,64,512, and 4096 on a GPU"
    )
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="default: %(default)s")
    methods = dict.fromkeys(record.quant_method for record in FORMATS)
    parser.add_argument("--quant-method", choices=methods, help="default: the model's, or none")
    parser.add_argument("--group-size", type=int, help="default: that of --quant-method")
    parser.add_argument("--framework", choices=_DEVICES, help="default: the first installed")


def _device(framework: str | None) -> Device:
    """The GPU, if the framework sees one."""
    names = [framework] if framework else [*_DEVICES]
    for name in filter(importlib.util.find_spec, names):
        return _DEVICES[name](on_gpu=_DEVICES[name](on_gpu=False).has_gpu())
    raise ImportError(f"bench needs {' or '.join(names)}, which is not installed")


def _layer(options: argparse.Namespace) -> tuple[LayerConfig, WeightFormat]:
    if options.model is not None:
        block = Block(options.model, options.layer or 0)
        config, stored = block.config, block.formats.routed
    elif len(options.shape) != 4:
        raise ValueError(f"--shape must be the four numbers H,I,E,k, but has {len(options.shape)}")
    else:
        config, stored = LayerConfig(*options.shape), UNQUANTIZED
    if options.quant_method or options.group_size is not None:
        stored = weight_format(options.quant_method or stored.quant_method, options.group_size)
    config.check_sizes(LayerFormats(stored, stored))
    return config, stored


def run_bench(options: argparse.Namespace) -> bool:
    """Returns whether every result was right."""
    config, stored = _layer(options)
    device = _device(options.framework)
    problem = Problem(
        hidden=config.hidden_size,
        width=config.moe_intermediate_size,
        experts=config.num_experts,
        top_k=config.top_k,
        shared_width=config.shared_intermediate_size,
        activation=config.activation,
        dtype=options.dtype,
        **stored.keywords,
    )
    routing: dict[str, Any] = {name: getattr(config, name) for name in _ROUTING}
    workload = Workload(device, problem, routing)
    workload.batches(1)[0].block()  # what the op refuses, it refuses before the slow steps
    print(
        f"block     H = {problem.hidden}, I = {problem.width}, E = {problem.experts}, "
        f"k = {problem.top_k}, shared width {problem.shared_width}, {options.dtype}, {stored}"
    )
    rates, framework = measure_rates(device, problem), device.framework
    print(
        f"device    the {'GPU' if device.on_gpu else 'CPU'}, through {device.framework_name} "
        f"{framework.__version__}, reads {rates.bytes / 1e3:.0f} GB/s and multiplies at "
        f"{rates.flops / 1e3:.0f} GFLOP/s"
    )
    print_header("T", "µs", "floor, µs", "÷ floor", "kernels")
    for tokens in options.tokens or (*_TOKENS, *[4096] * device.on_gpu):
        batches = workload.batches(tokens)
        try:
            workload.check("the block", Batch.block, batches[0])
        except AssertionError as error:
            print(f"FAILED: {error}")
            return False
        ours, kernels = microseconds(device, Batch.block, batches), last_kernel_choice()
        floor = workload.floor(batches, rates, with_router=True)
        print_row(tokens, *shown(ours, floor), ours / floor, kernels)
    return True
