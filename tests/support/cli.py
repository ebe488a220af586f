"""Running the CLI in a subprocess."""

import json
import subprocess
import sys


def run_cli(*arguments, status=0, cwd=None):
    """Run the CLI, and assert that it exits with `status` and prints no traceback."""
    command = [sys.executable, "-m", "smallobjdb_cli", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, errors="surrogateescape", cwd=cwd)
    assert process.returncode == status, process.stderr
    assert "Traceback" not in process.stderr
    return process


def read_cli_rows(*arguments, status=0):
    return [json.loads(line) for line in run_cli(*arguments, "--format", "jsonl", status=status).stdout.splitlines()]
