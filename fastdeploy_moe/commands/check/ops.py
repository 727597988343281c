"""Each op, format, layout and activation against the reference. The records say which exist."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

import fastdeploy_moe

from ... import reference, testing
from ..._arrays import Array
from ...activations import FORMULAS
from ...formats import FORMATS
from ...testing import Device, Problem

Check = tuple[str, Callable[[], None]]

SMALL = Problem(5, 512, 128, experts=8, biases=True, shared_width=256)
# On a GPU, each of these batches gets other kernels.
TOKEN_COUNTS = (1, 20, 600)


def checks(device: Device) -> Iterator[Check]:
    def check(ops: Iterable[str], *variants: dict[str, Any]) -> Callable[[], None]:
        problems = [SMALL.but(tokens=t, **variant) for t in TOKEN_COUNTS for variant in variants]
        return partial(_check_all, device, ops, problems)

    for op in dict.fromkeys((*testing.OPS, "moe_block")):
        yield op, check([op], {})
    with_weights = ("moe_expert_ffn", "moe_block")
    dtypes = ("bfloat16", "float16") if device.on_gpu else ("bfloat16", "float16", "float32")
    for record in FORMATS:
        options = record.keywords
        yield str(record), check(with_weights, *(options | {"dtype": dtype} for dtype in dtypes))
    for layout in testing.LAYOUTS:
        yield f"weights laid out as {layout}", check(with_weights, {"layout": layout})
    for name in FORMULAS:
        yield f"activation={name!r}", check(with_weights, {"activation": name})
    yield "batch_invariant", partial(_check_batch_invariance, device)


def kernel_choices(device: Device) -> Iterator[tuple[str, str]]:
    for tokens in TOKEN_COUNTS:
        _call(device, "moe_block", SMALL.but(tokens=tokens).arguments("moe_block"))
        yield f"T = {tokens}", fastdeploy_moe.last_kernel_choice()


def expect_same(actual: Array, expected: Array) -> None:
    if actual.shape != expected.shape or actual.tobytes() != expected.tobytes():
        raise AssertionError("the outputs differ")


def _call(device: Device, op: str, arguments: dict[str, Any]) -> list[Array]:
    outputs = getattr(fastdeploy_moe, op)(**device.tensors(arguments))
    return [device.to_numpy(t) for t in (outputs if isinstance(outputs, tuple) else [outputs])]


def _check_all(device: Device, ops: Iterable[str], problems: list[Problem]) -> None:
    for op in ops:
        for problem in problems:
            try:
                _compare(device, op, problem.arguments(op))
            except AssertionError as error:
                raise AssertionError(f"{op} on {problem}: {error}") from None


def _compare(device: Device, op: str, arguments: dict[str, Any]) -> None:
    outputs, define = _call(device, op, arguments), partial(getattr(reference, op), **arguments)
    expected = define()
    if testing.used_fp8():
        with testing.fp8_activations():
            return testing.assert_as_close_as_fp8(outputs[0], expected, define())
    for actual, right in zip(outputs, expected if len(outputs) > 1 else [expected], strict=True):
        if actual.dtype.kind != "i":
            testing.assert_rows_close(actual, right)
        elif not np.array_equal(actual, right):
            raise AssertionError("the indices differ")


def _check_batch_invariance(device: Device) -> None:
    arguments = SMALL.but(tokens=TOKEN_COUNTS[-1]).arguments("moe_block", batch_invariant=True)
    (whole,) = _call(device, "moe_block", arguments)
    for tokens in TOKEN_COUNTS[:-1]:
        (part,) = _call(device, "moe_block", arguments | {"x": arguments["x"][-tokens:]})
        expect_same(part, whole[-tokens:])
