"""Check and time torchem on a GPU: the CUDA tests, a tile sweep, then the benchmark.

Run it from a plain checkout: python scripts/gpu_check.py. It takes under 8 minutes, uses no
network, and goes on past any failure. --dry-run does the same at toy sizes on the CPU.
"""

import argparse
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# The seconds that each part may take.
LIMITS = {"tests": 170, "sweep": 100, "benchmark": 190}
# The files that have tests for a GPU. The most telling come first, in case time runs out.
GPU_TESTS = ["device", "triton", "chains", "kernels", "faults", "hmm", "groups", "contract"]


def pytest_runtest_logreport(report: Any) -> None:
    """A pytest hook, since pytest itself shows failures last, where a timeout loses them."""
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}\n", flush=True)


pytest_collectreport = pytest_runtest_logreport


def command(part: str, dry_run: bool, workers: str) -> list[str]:
    if part != "tests":
        return [sys.executable, "-m", "bench.gpu", part, *(["toy"] if dry_run else [])]
    return [
        *(sys.executable, "-m", "pytest", "-p", "gpu_check", "-m", "gpu"),
        *("-q", "-rfEs", "--tb=short", "--continue-on-collection-errors"),
        *(["-n", workers] if find_spec("xdist") else []),
        *(["-k", "test_stored_scores"] if dry_run else []),
        *(f"tests/test_{name}.py" for name in GPU_TESTS),
    ]


def run(
    arguments: list[str], environment: dict[str, str], seconds: float, write: Callable[[bytes], Any]
) -> str:
    """Pass a program's output to `write` as it comes, and say how it ended."""
    with subprocess.Popen(
        arguments, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        timer = threading.Timer(seconds, process.kill)
        deadline = time.monotonic() + seconds
        timer.start()
        try:
            while output := process.stdout.read1():
                write(output)
            process.wait()
        finally:
            timer.cancel()
    if not process.returncode:
        return "passed"
    return "failed" if time.monotonic() < deadline else "ran out of time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--dry-run", action="store_true")
    parser.add_argument(
        "--output", type=Path, default="runs/gpu_check.log", help="gets all that is printed"
    )
    parser.add_argument(
        "--workers", default="auto", help="processes for the tests, if pytest-xdist is installed"
    )
    args = parser.parse_args()
    paths = [str(ROOT), str(ROOT / "scripts"), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "SCIPY_ARRAY_API": "1",
        **({"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if args.dry_run else {}),
    }
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with args.output.open("wb") as file:

        def write(output: bytes) -> None:
            for stream in (file, sys.stdout.buffer):
                stream.write(output)
                stream.flush()

        results, stretch = {}, sum(LIMITS.values()) / sum(map(LIMITS.get, args.parts))
        for part in args.parts:
            write(f"\n## {part}\n\n".encode())
            begin, arguments = time.monotonic(), command(part, args.dry_run, args.workers)
            results[part] = run(arguments, environment, stretch * LIMITS[part], write)
            write(f"\n{part}: {time.monotonic() - begin:.0f} s\n".encode())
        write(b"\n## results\n\n")
        for part, result in results.items():
            write(f"{part}: {result}\n".encode())
    sys.exit(set(results.values()) != {"passed"})


if __name__ == "__main__":
    main()
