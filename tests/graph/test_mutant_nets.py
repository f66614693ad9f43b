import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("resource")


def test_mutated_nets_give_a_result_or_our_own_error():
    command = [
        sys.executable,
        Path(__file__).with_name("mutant_nets.py"),
        "0",
        os.environ.get("CAFFELITE_MUTATIONS", "300"),
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert re.fullmatch(r"[1-9]\d+ ran, [1-9]\d+ refused, 0 failed\n", result.stdout), result.stdout + result.stderr
