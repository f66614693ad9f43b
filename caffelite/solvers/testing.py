"""Runs a solver's test nets, and logs their scores as Caffe does."""

from __future__ import annotations

from collections.abc import Sequence

from caffelite.net import Net
from caffelite.proto.caffe_pb2 import SolverParameter
from caffelite.solvers.process_group import ProcessGroup
from caffelite.solvers.resume import layer_states, set_layer_states
from caffelite.solvers.scores import Tally, describe
from caffelite.support.log import log


def run_tests(
    settings: SolverParameter, nets: Sequence[Net], group: ProcessGroup, iteration: int
) -> list[Tally] | None:
    """Each net's results, or None if a signal cut the tests short."""
    before, tallies = [layer_states(net) for net in nets], []
    for index, (net, batches) in enumerate(zip(nets, settings.test_iter)):
        log.info("Iteration %d, Testing net (#%d)", iteration, index)
        tally = Tally(net, settings.ap_version, settings.eval_type == "detection")
        if not _run_batches(tally, batches, group):
            log.info("Test interrupted.")
            for rewound, states in zip(nets, before):  # whoever goes on repeats the whole test
                set_layer_states(rewound, states)
            return None
        if settings.test_compute_loss:
            log.info("Test loss: %g", tally.loss)
        for line in tally.describe_classes() if settings.show_per_class_result else ():
            log.info("%s", line)
        for number, line in enumerate(describe(net, tally.means)):
            log.info("    Test net output #%d: %s", number, line)
        tallies.append(tally)
    return tallies


def _run_batches(tally: Tally, batches: int, group: ProcessGroup) -> bool:
    for works in group.test_rounds(tally.net, batches):
        if group.requests.stop or group.requests.interrupt:
            return False
        if works:
            tally.run_batch()
    group.pool(tally)
    return True
