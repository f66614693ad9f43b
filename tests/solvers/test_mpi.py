import os
import pickle
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import fork_runs
import mpi_cases
import numpy as np
import pytest
from solver_cases import weights_of

from caffelite.cli import main
from caffelite.solvers.mpi.gradients import worth_factoring
from caffelite.support import cores
from caffelite.support.launch import launch

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
RANKS = int(os.environ.get("CAFFELITE_TEST_RANKS", "2"))
TRAIN = ("-m", "caffelite", "train", "--solver", "solver.prototxt")
needs_mpi = pytest.mark.skipif(not (MPIEXEC and find_spec("mpi4py")), reason="needs mpi4py and mpiexec")


def mpiexec(*arguments, **variables):
    paths = [str(Path(mpi_cases.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [MPIEXEC, "-n", str(RANKS), sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """One job runs all the cases. Gives its folder, and each rank's results."""
    folder = tmp_path_factory.mktemp("job")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        mpi_cases.write_data()
        done = mpiexec(mpi_cases.__file__, "run_all")
    assert done.returncode == 0, done.stderr[-3000:]
    return folder, [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(RANKS)]


@pytest.fixture
def ranks(job, in_empty_folder, monkeypatch):
    monkeypatch.chdir(job[0])
    return job[1]


def assert_identical(first, second):
    assert [array.tobytes() for array in first] == [array.tobytes() for array in second]


def assert_close(first, second):
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


@needs_mpi
@pytest.mark.parametrize("case", mpi_cases.CASES)
def test_ranks_match_one_process_with_their_whole_batch(ranks, case):
    assert_close(ranks[0][case], mpi_cases.run_case(case))
    assert_identical(ranks[0][case], ranks[-1][case])


@needs_mpi
@pytest.mark.parametrize("name", fork_runs.NETS)
def test_the_forks_layers_train_and_resume_on_ranks(ranks, name):
    whole, resumed = ranks[0]["forks"][name]
    assert_identical(whole, resumed)
    assert_identical(whole, ranks[-1]["forks"][name][0])
    if name not in fork_runs.BY_BATCH:
        assert_close(whole, fork_runs.whole_and_resumed(name, "alone")[0])


@needs_mpi
def test_ranks_share_weights_and_statistics_but_not_masks(ranks):
    (first, _, first_mask), (last, _, last_mask) = ranks[0]["noisy"][0], ranks[-1]["noisy"][0]
    assert_identical(first, last)
    assert 0.3 < np.mean(first_mask != last_mask) < 0.7


@needs_mpi
def test_resume_is_exact_on_as_many_ranks(ranks):
    for whole, resumed, _ in (run for rank in ranks for run in rank["noisy"]):
        assert_identical(whole, resumed)


@needs_mpi
def test_resume_goes_on_with_another_number_of_ranks(ranks):
    resumed, whole = (mpi_cases.build("momentum: 0.9") for _ in range(2))
    resumed.restore("saved/run_iter_3.solverstate")
    resumed.step(3)
    whole.restore("saved/run_iter_6.solverstate")
    assert_close(weights_of(resumed.net), weights_of(whole.net))


@needs_mpi
def test_only_the_wide_layer_is_factored_and_cores_are_shared(ranks):
    assert ranks[0]["factored"] == ["wide"]
    assert "CAFFELITE_THREADS" in os.environ or sum(rank["threads"] for rank in ranks) <= max(cores.CORES, RANKS)


@pytest.mark.parametrize(("rows", "ranks", "wanted"), [(64, 2, True), (64, 8, True), (64, 64, False), (512, 2, False)])
def test_factoring_weighs_bytes_against_products(rows, ranks, wanted):
    assert worth_factoring(rows, 9216, 4096, ranks) == wanted


def write_unlucky_run():
    mpi_cases.write_data()
    settings = "momentum: 0.9 max_iter: 8 snapshot: 2 display: 1"
    Path("solver.prototxt").write_text(mpi_cases.solver_text(settings, middle=mpi_cases.MISHAP, ranks=RANKS))


def saved_iterations():
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path("saved").glob("*.solverstate"))


@needs_mpi
@pytest.mark.parametrize(("mishap", "message"), [("bug", "ZeroDivisionError: bad luck"), ("refusal", "bad luck")])
def test_an_error_on_one_rank_ends_the_job(mishap, message):
    write_unlucky_run()
    done = mpiexec(*TRAIN, MISHAP=mishap)
    assert done.returncode != 0
    assert message in done.stderr
    assert saved_iterations() == [2, 4]


@needs_mpi
def test_a_signal_on_one_rank_stops_all_with_a_snapshot():
    write_unlucky_run()
    done = mpiexec(*TRAIN, MISHAP="SIGTERM")
    assert done.returncode == 0
    assert done.stderr.count("Optimization stopped early") == done.stderr.count("Iteration 3, lr") == 1
    assert saved_iterations() == [2, 4, 5]


@needs_mpi
def test_a_killed_rank_leaves_a_snapshot_that_resumes():
    write_unlucky_run()
    assert mpiexec(*TRAIN, MISHAP="SIGKILL").returncode != 0
    assert saved_iterations() == [2, 4]
    done = mpiexec(*TRAIN, "--snapshot", "latest")
    assert "run_iter_4.solverstate" in done.stderr
    assert (done.returncode, saved_iterations()) == (0, [2, 4, 6, 8])


@needs_mpi
def test_a_rank_that_exits_early_ends_the_job():
    mpi_cases.write_data()
    done = mpiexec(mpi_cases.__file__, "leave_early")
    assert done.returncode != 0
    assert "has exited, but rank 0 is still training" in done.stderr


@pytest.mark.parametrize(("tasks", "status"), [("1", 0), ("2", 1)])
def test_without_mpi4py_only_a_single_task_trains(tasks, status, monkeypatch, capsys):
    mpi_cases.write_data()
    Path("solver.prototxt").write_text(mpi_cases.solver_text("max_iter: 1"))
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", tasks)
    assert main(TRAIN[2:]) == status
    assert ("pip install mpi4py" in capsys.readouterr().err) == bool(status)
    assert Path("saved").exists() != bool(status)


def test_a_batch_script_is_not_a_launch_and_mpiexec_outranks_slurm(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert launch() == (0, 1)
    for name, value in {"SLURM_STEP_NUM_TASKS": "2", "PMI_RANK": "5", "PMI_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    assert launch() == (5, 8)


@needs_mpi
def test_ranks_stop_early_together_and_resume_from_the_best():
    mpi_cases.write_data()
    settings = 'type: "AdamW" lr_policy: "cosine" warmup_iter: 2 max_iter: 90 test_iter: 3 test_interval: 2'
    Path("solver.prototxt").write_text(mpi_cases.solver_text(settings, middle=mpi_cases.NOISE, ranks=RANKS))
    flags, runs = ("--keep_best", "loss", "--best_is", "highest", "--patience", "2"), []
    for start in ("latest", "saved/run_best.solverstate"):
        done = mpiexec(*TRAIN, *flags, "--snapshot", start)
        assert done.stderr.count("has not improved in 2 tests") == 1, done.stderr[-3000:]
        runs.append({path.name: path.read_bytes() for path in Path("saved").glob("*.caffemodel")})
        for path in Path("saved").glob("run_iter_*"):
            path.unlink()
    assert len(runs[0]) == 2
    assert runs[0] == runs[1]
