"""The plans that a net ran last, as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from caffelite.blob import Blob
from caffelite.execution.context import Context
from caffelite.execution.range_runner import RangeRunner
from caffelite.ir.operations import live
from caffelite.ir.printing import Printer
from caffelite.support.escaping import printable


def describe(context: Context, blobs: Mapping[str, Blob], runners: Sequence[RangeRunner]) -> Iterator[str]:
    """For each pass, every operation beside its layer, and then the kernel calls of each group of fused layers."""
    layers = [printable(instance.message.name) for instance in context.instances]
    names = {}
    for name, instance in zip(layers, context.instances):
        for slot, blob in enumerate(instance.layer.blobs):
            for part, array in (("", blob.values), (".diff", blob.gradient)):
                if buffer := context.buffers.buffer_of(array):
                    names[buffer] = f"{name}.{slot}{part}"
    for runner in runners:
        own = runner.blob_buffers()
        printer = Printer(
            {own[blob]: printable(name) for name, blob in reversed(list(blobs.items())) if blob in own} | names
        )
        for direction, work in runner.ran.items():
            yield f"{direction}, {layers[runner.start]} to {layers[runner.end - 1]}:"
            width = max(len(name) for name in layers[runner.start : runner.end])
            yield from (f"  {layers[op.owner]:{width}}  {printer.line(op)}" for op in live(work.ops, work.keep))
            yield "runs as:"
            for owners, calls in work.program.describe():
                yield f"  {' + '.join(layers[owner] for owner in owners)}: {calls}"
