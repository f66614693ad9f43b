"""A solver's group when a launcher has started several processes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from types import TracebackType

import numpy as np

from caffelite.blob import Array, Blob
from caffelite.layers.detection.listing import ListingLayer
from caffelite.layers.faces import Annealed
from caffelite.layers.python import Python
from caffelite.layers.recurrent import LSTM, RNN
from caffelite.layers.segmentation import SegAccuracy
from caffelite.layers.sources.files import StreamLayer
from caffelite.net import Net
from caffelite.solvers.mpi.gradients import SharedUpdatePath
from caffelite.solvers.mpi.world import join_world
from caffelite.solvers.process_group import ProcessGroup, Value
from caffelite.solvers.resume import LayerStates, layer_states
from caffelite.solvers.scores import Tally
from caffelite.solvers.signals import Requests
from caffelite.solvers.update import NewPath
from caffelite.support.seeds import new_seed, set_random_seed

EFFECT_BITS = {"stop": 2, "snapshot": 4, "interrupt": 8}  # in the answer to a roll call, above the wish


def _streams(net: Net) -> list[StreamLayer]:
    return [instance.layer for instance in net.engine.instances if isinstance(instance.layer, StreamLayer)]


def _can_split_test(net: Net) -> bool:
    """Python layers choose their own records, and recurrent or counting ones carry state from batch to batch."""
    layers = [instance.layer for instance in net.engine.instances]
    counts_on = any(isinstance(layer, (SegAccuracy, Annealed)) and layer.get_state() is not None for layer in layers)
    return not counts_on and not any(isinstance(layer, (Python, LSTM, RNN)) for layer in layers)


def _follows_a_list(net: Net) -> bool:
    """Such a test must run on one rank, which sees every image in order."""
    return any(isinstance(each.layer, ListingLayer) and each.layer.listed for each in net.engine.instances)


class Ranks(ProcessGroup):
    def __init__(self) -> None:
        self.world = join_world()
        self.rank, self.count = self.world.rank, self.world.count
        self.requests = Requests(shared=True)
        self._statistics: list[Blob] = []
        self._alike = True  # whether all ranks round the same way

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.world.failed |= error is not None

    def share_seed(self) -> None:
        set_random_seed(self.from_leader(new_seed()))

    def divide(self, net: Net, test_nets: list[Net]) -> None:
        self.world.roll_call()
        for each in (net, *test_nets):
            for instance in each.engine.instances:
                if each is net or not isinstance(instance.layer, StreamLayer):
                    instance.layer.set_rank(self.rank, self.count)
        self._alike = len(set(self.world.comm.allgather(net.engine.buffers.backend.describe()))) == 1
        self._statistics = [blob for layer in net.engine.layers_with_statistics for blob in layer.blobs]

    @property
    def new_path(self) -> NewPath:
        return partial(SharedUpdatePath, self.world)

    def agree(self, wish: bool = True) -> bool:
        heard = {self.requests.heard.pop() for _ in range(len(self.requests.heard))}
        answers = self.world.roll_call(wish + sum(EFFECT_BITS[effect] for effect in heard))
        for effect, bit in EFFECT_BITS.items():
            if any(answer & bit for answer in answers):
                setattr(self.requests, effect, True)
        return all(answer & 1 for answer in answers)

    def average_pass(self, loss: float) -> float:
        self.agree()  # so that a signal ends this iteration, not the next
        arrays = [blob.values.write((blob.count,)) for blob in self._statistics]
        means = np.concatenate([[loss], *arrays], dtype=np.float64)
        self.world.average([means])
        start = 1
        for array in arrays:
            array[:] = means[start : start + array.size]
            start += array.size
        return float(means[0])

    def test_rounds(self, net: Net, batches: int) -> Iterator[bool]:
        """Together the ranks read exactly the records that one process would, so the last round may leave some idle."""
        splits, streams = _can_split_test(net) or _follows_a_list(net), _streams(net)
        width = 1 if _follows_a_list(net) else self.count
        for done in range(0, batches, width if splits else 1):
            working = min(width, batches - done) if splits else self.count
            for layer in streams if splits and self.rank < working else ():
                layer.set_rank(self.rank, working)
            self.agree()
            yield self.rank < working
            if working < self.count:
                for layer, state in zip(streams, self.from_leader([layer.get_state() for layer in streams])):
                    layer.set_state(state)

    def pool(self, tally: Tally) -> None:
        self.world.roll_call()
        tally.replace(self.world.comm.allgather(tally.sums))

    def from_leader(self, value: Value) -> Value:
        self.world.roll_call()
        shared: Value = self.world.comm.bcast(value)
        return shared

    def copy_from_leader(self, net: Net, history: Iterable[Array] = ()) -> None:
        self.world.roll_call()
        blobs = [parameter.blob for parameter in net.engine.parameters]
        for array in (*(blob.values.write(blob.shape) for blob in blobs), *history):
            self.world.comm.Bcast(array)

    def prepare_snapshot(self, nets: list[Net], history: list[Array]) -> list[list[LayerStates]]:
        if not self._alike:  # factored gradients round differently, and a resume would start all from rank 0's
            self.copy_from_leader(nets[0], history)
        own = [layer_states(net) for net in nets]
        differing = [
            {key: state for key, state in states.items() if state != leaders.get(key)}
            for states, leaders in zip(own, self.from_leader(own))
        ]
        return list(self.world.comm.gather(differing) or ())[1:]
