"""Real processes on the loopback interface."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [*command, *arguments], env=environment, capture_output=True, text=True, timeout=240
    )
    assert run.returncode == 0, run.stderr[-6000:]
    return run.stdout


def test_two_ranks(tmp_path):
    torchrun(ROOT / "tests/ranks.py", "all", tmp_path)


def test_a_lost_rank_resumes(tmp_path):
    torchrun("--max-restarts=1", ROOT / "tests/ranks.py", "restart", tmp_path)


def test_the_example():
    output = torchrun(ROOT / "examples/distributed.py", "--rows=3000")
    fitted, truth = map(float, re.search(r"row: (\S+) \(the truth: (\S+)\)", output).groups())
    assert "converged on 2" in output and abs(fitted - truth) < 0.3
