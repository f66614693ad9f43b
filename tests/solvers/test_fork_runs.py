import fork_runs
import pytest


@pytest.mark.parametrize("name", fork_runs.NETS)
def test_a_run_with_a_forks_layers_resumes_exactly(in_empty_folder, name):
    fork_runs.write_data()
    whole, resumed = fork_runs.whole_and_resumed(name)
    assert [array.tobytes() for array in whole] == [array.tobytes() for array in resumed]
