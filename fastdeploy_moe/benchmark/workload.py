"""A random layer and its batches on a device, their floor, and a check of results."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from .. import reference
from .._arrays import Array
from ..activations import HALVES, Activation
from ..experts import ExpertWeights, Tensor
from ..formats import BLOCK_FP8, VALUES, StoredTensor, WeightFormat, weight_format
from ..ops import moe_block, moe_route, router_logits
from ..testing import Device, Problem, assert_rows_close, fp8_activations, used_fp8
from ..testing.weights import PROJECTIONS, fields_of, map_arrays, normal

MOST_CALLS = 16
TOKENS_TO_ROTATE = 32768
WEIGHT_BYTES_TO_ROTATE = 800 << 20
RENORMALIZED_SOFTMAX: Mapping[str, Any] = {"renormalize": True}
_CHECKED_PLACES = 4
# A single row strays further from the usual rule's error than the mean of many does.
_ONE_ROW_FP8_MARGIN = 1.25
_SLAB = 512


class Rates(NamedTuple):
    """What a device does in a microsecond."""

    bytes: float
    flops: float


@dataclasses.dataclass(frozen=True)
class Batch:
    """The tensors of one call. `logits` are x @ gate_weight."""

    x: Tensor
    logits: Tensor
    top_k: int
    routing: Mapping[str, Any]
    gate_weight: Tensor
    gate_bias: Tensor | None
    experts: ExpertWeights
    shared: ExpertWeights | None

    def route(self) -> tuple[Tensor, Tensor]:
        return moe_route(self.logits, self.top_k, **self.routing)

    def block(self, **options: Any) -> Tensor:
        return moe_block(
            self.x,
            self.gate_weight,
            self.experts,
            top_k=self.top_k,
            gate_bias=self.gate_bias,
            shared=self.shared,
            **self.routing,
            **options,
        )


def stored_bytes(experts: ExpertWeights | None) -> int:
    tensors = fields_of(experts).values() if experts else ()
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, np.ndarray))


class Workload:
    """Enough copies of a problem's block that no call finds its weights in a cache."""

    def __init__(
        self, device: Device, problem: Problem, routing: Mapping[str, Any] = RENORMALIZED_SOFTMAX
    ) -> None:
        self.device, self.problem, self.routing = device, problem, routing
        drawn, rng = problem.but(biases=False).views("moe_block"), np.random.default_rng(1)
        gate_shape = (problem.hidden, problem.experts)
        # The skew is a preference for some experts that all tokens share.
        skew = normal(rng, gate_shape[1:], np.float32, problem.skew) if problem.skew else None
        self.arrays = {
            "gate_weight": normal(rng, gate_shape, np.float32, problem.hidden**-0.5),
            "gate_bias": skew,
            "experts": drawn["experts"],
            "shared": drawn["shared"],
        }
        copies = min(MOST_CALLS, -(-WEIGHT_BYTES_TO_ROTATE // stored_bytes(drawn["experts"])))
        self.layers = [device.tensors(self.arrays) for _ in range(copies)]

    def _rows(self, count: int) -> Array:
        """The first row is the same whatever the count."""
        return normal(np.random.default_rng(2), (count, self.problem.hidden), self.problem.dtype, 1)

    def _batch(self, x: Tensor, layer: Mapping[str, Any]) -> Batch:
        logits = router_logits(x, layer["gate_weight"], layer["gate_bias"])
        return Batch(x, logits, self.problem.top_k, self.routing, **layer)

    def batches(self, tokens: int) -> list[Batch]:
        calls = max(2, min(MOST_CALLS, TOKENS_TO_ROTATE // tokens))
        rows = self.device.tensor(self._rows(calls * tokens))
        return [
            self._batch(
                rows[i * tokens : (i + 1) * tokens].clone(), self.layers[i % len(self.layers)]
            )
            for i in range(calls)
        ]

    def floor(self, batches: Sequence[Batch], rates: Rates, with_router: bool = False) -> float:
        """The longer of moving the experts that were hit, x and the output, and the arithmetic."""
        problem, tokens = self.problem, batches[0].x.shape[0]
        hit = statistics.mean(np.unique(self.device.to_numpy(b.route()[0])).size for b in batches)
        moved = hit / problem.experts * stored_bytes(self.arrays["experts"])
        moved += stored_bytes(self.arrays["shared"])
        moved += 2 * tokens * problem.hidden * problem.dtype.itemsize
        matrices = Activation.of(problem.activation).columns_per_feature + 1
        columns = matrices * (problem.top_k * problem.width + problem.shared_width)
        if with_router:
            moved += self.arrays["gate_weight"].nbytes
            columns += problem.experts
        return float(max(moved / rates.bytes, 2 * tokens * problem.hidden * columns / rates.flops))

    def check(
        self, name: str, layer: Callable[[Batch], Tensor], batch: Batch, tolerance: float = 0.01
    ) -> None:
        """Puts one token at places all over a copy of the batch, and compares their outputs.

        The reference is slow at these sizes, and this way a workload needs only one row of it.
        """
        x, token = batch.x.clone(), self.device.tensor(self._rows(1))
        places = np.linspace(0, x.shape[0] - 1, _CHECKED_PLACES).astype(int).tolist()
        for place in places:
            x[place : place + 1] = token
        output = layer(self._batch(x, self.layers[0]))
        if self.problem.quant_method in BLOCK_FP8.names and used_fp8():
            tolerance = _ONE_ROW_FP8_MARGIN * self._usual_fp8_error
        rows = np.concatenate([self.device.to_numpy(output[at : at + 1]) for at in places])
        try:
            assert_rows_close(rows, self._expected.repeat(len(rows), axis=0), tolerance)
        except AssertionError as error:
            raise AssertionError(f"{name} is wrong at T = {x.shape[0]}: {error}") from None

    @functools.cached_property
    def _expected(self) -> Array:
        return self._reference_row()

    @functools.cached_property
    def _usual_fp8_error(self) -> float:
        expected = self._expected
        with fp8_activations():
            return float(reference.row_errors(self._reference_row(), expected)[0])

    def _reference_row(self) -> Array:
        """A sum over narrow slabs of the token's experts, which many threads can work on."""
        problem, arrays, x = self.problem, self.arrays, self._rows(1).astype(np.float64)
        logits = x @ arrays["gate_weight"] + (arrays["gate_bias"] if problem.skew else 0)
        (ids,), (weights,) = reference.moe_route(logits, problem.top_k, **self.routing)
        chosen = [
            (w, _one(arrays["experts"], e), problem.width)
            for e, w in zip(ids, weights, strict=True)
        ]
        if problem.shared_width:
            chosen.append((1.0, arrays["shared"], problem.shared_width))
        stored = weight_format(problem.quant_method, problem.group_size, problem.zero_points)

        def term(weight: float, expert: ExpertWeights, features: range | None) -> Array:
            slab = _slab(expert, stored, features) if features else expert
            return weight * reference.moe_shared_expert(x, slab)

        with ThreadPoolExecutor() as pool:
            terms = [
                pool.submit(term, weight, expert, features)
                for weight, expert, width in chosen
                for features in _slabs_of(width)
            ]
        return np.asarray(sum(each.result() for each in terms))


def _one(experts: ExpertWeights, index: int) -> ExpertWeights:
    one: ExpertWeights = map_arrays(lambda array: array[index : index + 1], experts)
    return one


def _slabs_of(width: int) -> Sequence[range | None]:
    return [None] if width % _SLAB else [range(at, at + _SLAB) for at in range(0, width, _SLAB)]


def _slab(expert: ExpertWeights, stored: WeightFormat, features: range) -> ExpertWeights:
    """The narrower expert that has only these of the I features."""
    activation = Activation.of(expert.activation)
    sections = 2 if activation.layout == HALVES else 1
    each = activation.columns_per_feature // sections
    outputs = range(each * features.start, each * features.stop)
    fields = {}
    tensors = {VALUES: StoredTensor("nk")} if expert.layout == "nk" else stored.tensors
    for suffix, tensor in tensors.items():
        first, second = (name + (suffix or "_weight") for name in PROJECTIONS)
        fields[first] = tensor.take_outputs(getattr(expert, first), outputs, sections)
        fields[second] = tensor.take_inputs(getattr(expert, second), features)
    return dataclasses.replace(expert, **fields)
