"""What a pass leaves behind: the way from a blob to the tensor that holds its values.

Nothing here refers to a blob or, strongly, to a net. So a blob that outlives its net can still fetch its values, and a
net that is dropped is freed at once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakMethod

from caffelite.blob import Array, SyncedArray, now
from caffelite.errors import CaffeError, require
from caffelite.ir import Buffer, Tensor
from caffelite.ir.backend import Backend, Program
from caffelite.ir.operations import Operation
from caffelite.ir.sizes import Binding, Tape
from caffelite.support.turns import Turns


class Outcome:
    """The sizes at which a program ran last, and the back end that holds its tensors."""

    def __init__(self) -> None:
        self.binding = Binding(())
        self._resolved: dict[Tensor, Tensor] = {}

    def resize(self, backend: Backend, binding: Binding) -> None:
        self._backend, self.binding, self._resolved = backend, binding, {}

    def resolved(self, tensor: Tensor) -> Tensor:
        """The tensor at these sizes."""
        return self._resolved.get(tensor) or self._resolved.setdefault(tensor, tensor.at(self.binding))

    def copy_in(self, tensor: Tensor, array: SyncedArray) -> None:
        tensor = self.resolved(tensor)
        self._backend.copy_in(tensor, array.read(tensor.shape))

    def copy_out(self, tensor: Tensor, array: Array) -> None:
        tensor = self.resolved(tensor)
        if tensor.shape != array.shape:  # a kernel would read or write out of bounds
            raise CaffeError("a pass of another size began while this blob was being read; run forward() again")
        self._backend.copy_out(tensor, array)


@dataclass(frozen=True, slots=True, eq=False)
class Fetch:
    """A blob's provider."""

    outcome: Outcome
    tensor: Tensor

    def __call__(self, array: Array) -> None:
        self.outcome.copy_out(self.tensor, array)


class ForwardPrograms:
    """A trace's forward operations, compiled once for each set of buffers that a pass keeps."""

    def __init__(
        self, ops: list[Operation], named: frozenset[Buffer], tape: Tape, backend: Backend, places: Sequence[str]
    ) -> None:
        self.ops, self.tape, self.backend, self._places = ops, tape, backend, places
        self.named = named  # the buffers of all blobs
        self.programs: dict[tuple[frozenset[Buffer], int], Program] = {}

    def keeping(self, keep: frozenset[Buffer], repeats: bool = False) -> Program:
        """A program that `repeats` a pass leaves out what changes the model, such as BatchNorm's running sums."""
        changes = {op for op in self.ops if repeats and any(tensor.buffer.external for tensor in op.writes)}
        if (keep, len(changes)) not in self.programs:
            ops = [op for op in self.ops if op not in changes]
            self.programs[keep, len(changes)] = self.backend.compile(ops, keep, self.tape, self._places)
        return self.programs[keep, len(changes)]


class LastPass(Outcome):
    """The last forward pass over a range of layers. It derives what it dropped by running again, on its own input."""

    def __init__(self, turns: Turns, observable: bool, keep_more: Callable[[], frozenset[Buffer]]) -> None:
        super().__init__()
        self._observable = observable
        self._checksums: dict[SyncedArray, int] = {}  # of the weights that were handed out since the pass
        self._turns, self._keep_more = turns, WeakMethod(keep_more)  # type: ignore[arg-type]
        self._programs: ForwardPrograms | None = None
        self.kept: frozenset[Buffer] = frozenset()
        self.time = 0  # when it ended. Whatever has a later version has changed since.
        self._weights: Sequence[SyncedArray] = ()
        self._is_watching = False

    def note(self, programs: ForwardPrograms, kept: frozenset[Buffer], weights: Sequence[SyncedArray]) -> None:
        self._is_watching &= weights is self._weights
        self._programs, self.kept, self._weights = programs, kept, weights
        self._checksums.clear()
        self.time = now()  # already, since a blob whose view is held is fetched before the pass ends

    def watch_weights(self) -> None:
        """Have `before_change` called for each weight."""
        if not self._is_watching:
            self._is_watching = True
            for array in self._weights:
                array.watch(self)

    def before_change(self, array: SyncedArray) -> None:
        """A net that is to save memory derives nothing in advance. It can only tell later whether that was too late."""
        self._is_watching = False
        if self._observable:
            self.settle()
        elif array.version < self.time:
            self._checksums[array] = array.checksum()

    def _is_unchanged(self, array: SyncedArray) -> bool:
        if array in self._checksums:
            return self._checksums[array] == array.checksum()
        return array.version < self.time and (self._observable or not array.was_held)  # type: ignore[no-any-return]

    def settle(self) -> None:
        """Derive all that was dropped."""
        with self._turns.lock:
            if self._programs is not None:
                keep_more = self._keep_more()
                self.extend(keep_more() if keep_more else self._programs.named, "this blob")

    def extend(self, wanted: frozenset[Buffer], what: str) -> None:
        if not wanted <= self.kept:
            assert self._programs is not None
            require(
                all(map(self._is_unchanged, self._weights)) and self._programs.tape.bind(self.binding),
                f"{what} was not kept, and the weights may have changed since the pass. Run forward() again, or build "
                "the net with observable=True.",
            )
            program = self._programs.keeping(self.kept | wanted, repeats=True)
            program.resize(self.binding)
            program.refresh()
            program.run()
            self.kept |= wanted

    def copy_out(self, tensor: Tensor, array: Array) -> None:
        if tensor.buffer not in self.kept:
            self.settle()
            with self._turns.lock:  # a runner that has dropped its plans asks for nothing more
                self.extend(frozenset([tensor.buffer]), "this blob")
        Outcome.copy_out(self, tensor, array)
