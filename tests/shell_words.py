import json
import subprocess
import sys

from caffelite.support.quoting import command_line


def split_command(line):
    """The words that a program gets when this line is pasted after its name, in this system's shell."""
    echo = command_line([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"])
    return json.loads(subprocess.run(f"{echo} {line}", shell=True, capture_output=True, check=True).stdout)
