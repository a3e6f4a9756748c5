"""Check and time torchem on a GPU: the CUDA tests, a tile sweep, then the benchmark.

Run it from a plain checkout: python scripts/gpu_check.py. It takes under 8 minutes, uses no
network, and goes on past any failure. --dry-run does the same at toy sizes on the CPU.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The seconds that each part may take.
LIMITS = {"tests": 170, "sweep": 100, "benchmark": 190}
# The most telling first, in case time runs out.
GPU_TESTS = ["device", "triton", "chains", "kernels", "faults", "hmm", "contract"]


def command(part: str, dry_run: bool) -> list[str]:
    if part != "tests":
        return [sys.executable, "-u", "-m", "bench.gpu", part, *(["toy"] if dry_run else [])]
    files = [f"tests/test_{name}.py" for name in (["triton"] if dry_run else GPU_TESTS)]
    chosen = ["-k", "test_stored_scores"] if dry_run else []
    return [sys.executable, "-m", "pytest", "-q", "--tb=line", "-m", "gpu", *chosen, *files]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--dry-run", action="store_true")
    args = parser.parse_args()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "scripts")]),
        "SCIPY_ARRAY_API": "1",
        **({"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""} if args.dry_run else {}),
    }
    failed = []
    for part in args.parts:
        print(f"\n## {part}\n", flush=True)
        begin, limit = (
            time.monotonic(),
            sum(LIMITS.values()) * LIMITS[part] / sum(map(LIMITS.get, args.parts)),
        )
        try:
            subprocess.run(
                command(part, args.dry_run), cwd=ROOT, env=environment, timeout=limit, check=True
            )
        except subprocess.SubprocessError as error:
            print(error)
            failed.append(part)
        print(f"\n{part}: {time.monotonic() - begin:.0f} s", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
