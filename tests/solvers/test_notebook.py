"""What a notebook shows, with a stand-in for IPython's shell."""

import logging
import sys
import weakref
from types import SimpleNamespace

import pytest
from solver_cases import make_solver, two_layers

import caffelite
from caffelite.support.log import log, stderr_handler
from caffelite.support.progress import progress_bar

pytestmark = pytest.mark.usefixtures("in_empty_folder")


class Shell:
    kernel = None

    def __init__(self):
        self.outputs, self.draws, self._callbacks = {}, 0, []
        self.display_pub = self.events = self

    def publish(self, formats, metadata, transient, update):
        assert update == (transient["display_id"] in self.outputs)
        self.outputs[transient["display_id"]] = formats
        self.draws += 1

    def register(self, event, callback):
        self._callbacks.append(callback)

    def unregister(self, event, callback):
        self._callbacks.remove(callback)

    def end_cell(self, kind="text/plain"):
        for callback in list(self._callbacks):
            callback(None)
        outputs, self.outputs = self.outputs, {}
        return [formats[kind] for formats in outputs.values()]


@pytest.fixture
def shell(monkeypatch):
    shell, level = Shell(), stderr_handler.level
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(stderr_handler, "is_brief", True)
    stderr_handler.setLevel(logging.INFO)
    yield shell
    stderr_handler.setLevel(level)


def test_a_loop_of_steps_shares_one_bar_in_each_cell(shell, capsys, monkeypatch):
    monkeypatch.setattr("caffelite.support.notebook.REFRESH_SECONDS", 1e9)
    solver = make_solver("max_iter: 50 display: 1 test_iter: 1 test_interval: 8")
    for _ in range(20):
        solver.step(1)
    (shown,) = shell.end_cell()
    assert f"20/50  loss {solver.smoothed_loss:#.3g}" in shown
    assert "Test at 16: loss" in shown
    assert shell.draws == 2
    solver.step(5)
    assert "25/25" in shell.end_cell()[0]
    assert not [line for line in capsys.readouterr().err.splitlines() if "Compiling" not in line]


def test_solve_says_why_it_stopped_and_names_stay_text(shell):
    settings = 'base_lr: 0 max_iter: 50 test_iter: 1 test_interval: 2 keep_best: "loss" patience: 2'
    solver = make_solver(settings, 'name: "<b>"' + two_layers())
    solver.solve()
    alive = weakref.ref(solver)
    del solver
    assert alive() is None
    (shown,) = shell.end_cell("text/html")
    assert '&lt;b&gt; <progress value="4" max="50"' in shown
    assert "Stopped early: loss has not improved in 2 tests. Best loss: " in shown


def test_warnings_and_what_was_asked_for_still_show(shell, capsys):
    make_solver("debug_info: true display: 1").step(1)
    log.warning("careful")
    caffelite.log("mine")
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("[Forward] Layer hidden", "careful", "mine"))


def test_init_log_brings_the_log_back(shell, capsys):
    caffelite.init_log()
    make_solver("display: 1").step(2)
    assert "Train net output" in capsys.readouterr().err
    assert not shell.end_cell()


def test_a_bar_hides_those_inside_it_and_then_goes(shell):
    with progress_bar("Epoch 1", 3):
        make_solver().step(3)
        assert [formats["text/plain"] for formats in shell.outputs.values()] == ["Epoch 1 0/3"]
    assert shell.end_cell() == [""]
