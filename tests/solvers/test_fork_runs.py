import fork_runs
import pytest
from solver_cases import INPUTS, LOSS, assert_same_weights, dense, make_solver

from caffelite.errors import CaffeError


@pytest.mark.parametrize("name", fork_runs.NETS)
def test_a_run_with_a_forks_layers_resumes_exactly(in_empty_folder, name):
    fork_runs.write_data()
    whole, resumed = fork_runs.whole_and_resumed(name)
    assert [array.tobytes() for array in whole] == [array.tobytes() for array in resumed]


def test_a_step_that_fails_leaves_weights_unnormalised():
    net = INPUTS + dense("out", "data", 3, settings="normalize: true") + LOSS
    failed, fresh = make_solver(net=net), make_solver(net=net)
    failed.net.blobs["label"].data[0] = 3
    with pytest.raises(CaffeError, match="label 3"):
        failed.step(1)
    assert_same_weights(failed.net, fresh.net)
