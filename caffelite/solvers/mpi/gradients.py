"""Averages gradients over the ranks. Each parameter goes one of three ways.

- Factored: for a wide InnerProduct, ranks gather the two small factors of the weights' gradient, and each multiplies
  them out. The update stays inside that product, as on one process.
- Staged: the kernel that computes the gradient writes it into a bucket. A full bucket is summed over the ranks while
  the backward pass goes on, and the update reads it where it lies.
- Late: what must collect in a diff (shared weights, Python layers, callbacks) is averaged there after the pass.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from caffelite.blob import ALIGNMENT, Array, aligned_zeros
from caffelite.execution.parameters import ParameterBuffers
from caffelite.execution.trace import Gradient, GradientUse
from caffelite.graph.wiring import Parameter
from caffelite.ir import Plan, Tensor, where
from caffelite.ir.sizes import round_up
from caffelite.layers.inner_product import InnerProduct
from caffelite.solvers.mpi.world import World
from caffelite.solvers.parameter_state import ParameterState, RuleRecorder
from caffelite.solvers.update import UpdatePath

BUCKET_FLOATS = 2**20
FLOPS_PER_BYTE = 200  # what a machine computes while its link moves a byte: 250 GFLOP/s on 10 Gbit/s


def summing_bytes(floats: int, ranks: int) -> float:
    """What each rank receives in a bandwidth-optimal all-reduce."""
    return 8 * floats * (ranks - 1) / ranks


def gathering_bytes(rows: int, inputs: int, outputs: int, ranks: int) -> int:
    return 4 * rows * (inputs + outputs) * (ranks - 1)


def worth_factoring(rows: int, inputs: int, outputs: int, ranks: int) -> bool:
    """Gathering moves fewer bytes, but then every rank multiplies the other ranks' rows too."""
    extra_flops = 2 * rows * inputs * outputs * (ranks - 1)
    cost = gathering_bytes(rows, inputs, outputs, ranks) + extra_flops / FLOPS_PER_BYTE
    return 0 < cost < summing_bytes(inputs * outputs, ranks)


def _is_wide(state: ParameterState, passes: int, ranks: int) -> bool:
    instance = state.users[0]
    layer = instance.layer
    if not isinstance(layer, InnerProduct) or state.blob is not layer.blobs[0]:
        return False
    return worth_factoring(passes * math.prod(instance.first_shapes[0][:-1]), layer.inputs, layer.outputs, ranks)


def _in_buckets(states: list[ParameterState]) -> list[list[ParameterState]]:
    """In the order of the backward pass."""
    buckets: list[list[ParameterState]] = []
    filled = BUCKET_FLOATS
    for state in sorted(states, key=lambda state: -state.users[0].index):
        if filled >= BUCKET_FLOATS:
            buckets.append([])
            filled = 0
        buckets[-1].append(state)
        filled += state.blob.count
    return buckets


class _Place(NamedTuple):
    memory: Array
    full_buckets: int  # once this gradient is written


class SharedUpdatePath(UpdatePath):
    """The path of one rank among several. Its passes must all be announced by `next_pass`."""

    def __init__(
        self, world: World, recorder: RuleRecorder, states: Sequence[ParameterState], free: Collection[ParameterState]
    ) -> None:
        self.world, self._settings = world, recorder.settings
        free = [state for state in states if state in free]  # in the same order on all ranks
        self.factored = {state.parameter: state for state in free if _is_wide(state, self.passes, world.count)}
        self.buckets: list[Array] = []
        self._places: dict[Parameter, _Place] = {}
        staged = [state for state in free if state.parameter not in self.factored]
        for members in _in_buckets(staged):
            self._add_bucket(members)
        tensors = {state: Tensor.over(self._places[state.parameter].memory, (state.blob.count,)) for state in staged}
        super().__init__(recorder, states, free, tensors)
        self._uneven = _UnevenBatches(self)
        self._adds = Tensor.of(0.0)  # whether this pass adds to the buckets, or is the first
        self._pass = 0
        self._requests: list[Any] = []

    @property
    def passes(self) -> int:
        return self._settings.iter_size

    def _add_bucket(self, members: list[ParameterState]) -> None:
        sizes = [round_up(state.blob.count, ALIGNMENT // 4) for state in members]
        bucket, start = aligned_zeros(sum(sizes)), 0
        for state, size in zip(members, sizes):
            full = len(self.buckets) + (state is members[-1])
            self._places[state.parameter] = _Place(bucket[start : start + state.blob.count], full)
            start += size
        self.buckets.append(bucket)

    def next_pass(self, index: int) -> GradientUse:
        self._pass = index
        self._adds.array()[()] = index > 0
        if not self.factored:
            return self
        sizes = tuple(state.users[0].tops[0].count for state in self.factored.values())
        return self if len(set(self.world.roll_call(hash(sizes)))) == 1 else self._uneven

    def record(self, plan: Plan, buffers: ParameterBuffers, gradient: Gradient, even: bool = True) -> None:
        if gradient.parameter in self._places:
            self._stage(plan, self._places[gradient.parameter], gradient.tensor)
            return
        if gradient.parameter in self.factored:
            layer = gradient.layer
            assert isinstance(layer, InnerProduct)
            x, dy = layer.gradient_factors(plan, gradient.tensors, gradient.top_diffs)
            if even and worth_factoring(int(x.shape[0]), layer.inputs, layer.outputs, self.world.count):
                total = self._multiply_out(plan, layer, x, dy)
            else:
                total = Tensor.empty(gradient.tensor.shape)
                plan.host(self.world.comm.Allreduce, [self._share_of(plan, gradient.tensor)], [total])
            gradient = gradient._replace(tensor=total)
        super().record(plan, buffers, gradient)

    def _share_of(self, plan: Plan, tensor: Tensor) -> Tensor:
        return plan.compute(tensor * (1 / self.world.count), range(tensor.ndim))

    def _multiply_out(self, plan: Plan, layer: InnerProduct, x: Tensor, dy: Tensor) -> Tensor:
        rows = x.shape[0]
        factors = plan.contiguous(x), self._share_of(plan, dy)
        all_x, all_dy = (Tensor.empty((rows * self.world.count, factor.shape[1])) for factor in factors)
        for own, whole in zip(factors, (all_x, all_dy)):
            plan.host(self.world.comm.Allgather, [own], [whole])
        return layer.weight_gradient(plan, all_x, all_dy)

    def _stage(self, plan: Plan, place: _Place, gradient: Tensor) -> None:
        total, share = Tensor.over(place.memory, gradient.shape), gradient * (1 / self.world.count)
        if self.passes > 1:
            share += where(self._adds.along(0, total.ndim) > 0, total, 0)
        plan.assign(total, share)
        if place.full_buckets and total.ndim > 1:  # a call between small vectors would only keep them from fusing
            plan.host(partial(self._send_in_last_pass, place.full_buckets), [total])

    def _send_in_last_pass(self, full_buckets: int, written: Array) -> None:
        if self._pass == self.passes - 1:
            self._send(full_buckets)
            self.world.mpi.Request.Testall(self._requests)  # most libraries move data only inside their own calls

    def _send(self, full_buckets: int) -> None:
        self._requests += map(self.world.start_sum, self.buckets[len(self._requests) : full_buckets])

    def complete(self) -> None:
        self._send(len(self.buckets))
        late = [state.blob for state in self.gathered if state.parameter not in self.factored]
        self.world.average(blob.gradient.write(blob.shape) for blob in late)
        self.world.mpi.Request.Waitall(self._requests)
        self._requests = []


class _UnevenBatches:
    """For a pass in which the ranks' batches differ in size, as regions of interest do, and cannot be stacked."""

    def __init__(self, path: SharedUpdatePath) -> None:
        self._path = path

    def record(self, plan: Plan, buffers: ParameterBuffers, gradient: Gradient) -> None:
        self._path.record(plan, buffers, gradient, even=False)
