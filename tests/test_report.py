import base64
import csv

import pytest

from caffelite.errors import CaffeError
from caffelite.reports.page import Report

pytest.importorskip("matplotlib")


def test_names_stay_text_and_figures_are_embedded(tmp_path):
    name = '=<script>"$x^$'
    report = Report(tmp_path, name)
    report.heading(name)
    report.text(name)
    report.table([name, "value"], [[name, -1.5], [" +1", 2]], "table")
    with report.figure("plot", 1, 1, name) as figure:
        figure.suptitle(name)
    page = report.save().read_text(encoding="utf-8")
    assert "<script" not in page
    assert page.count("=&lt;script&gt;&quot;$x^$") == 8
    assert base64.b64encode((tmp_path / "plot.png").read_bytes()).decode() in page
    rows = list(csv.reader((tmp_path / "table.csv").read_text().splitlines()))
    assert rows == [[f"'{name}", "value"], [f"'{name}", "-1.5"], ["' +1", "2"]]


def test_a_folder_of_other_content_needs_force(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(CaffeError, match="--force"):
        Report(tmp_path, "Study")
    Report(tmp_path, "Study", subject="a", force=True).save()
    Report(tmp_path, "Study", subject="a").save()
    with pytest.raises(CaffeError, match="another report"):
        Report(tmp_path, "Study", subject="b")
    assert (tmp_path / "notes.txt").read_text() == "mine"
