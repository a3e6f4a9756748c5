"""The example, the scripts and every Python snippet in the docs run."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import gpu_check
import pytest

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if SNIPPET.search(p.read_text())
]


def run(script, *arguments):
    result = subprocess.run(
        [sys.executable, ROOT / script, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_quickstart(tmp_path):
    output = run(
        "examples/quickstart.py", "--patches=20000", "--components=4", f"--log-dir={tmp_path}"
    )
    mixture, normal = map(float, re.search(r"patch: (\S+) \(one normal: (\S+)\)", output).groups())
    assert mixture > normal + 10 and list(tmp_path.glob("events.*"))


def test_the_gdp_example_finds_the_great_moderation():
    assert re.search(r"198[34] to \d+: calm", run("examples/segment_gdp.py"))


@pytest.mark.parametrize(
    ("script", "arguments", "wins"),
    [
        ("deep_clustering", ["--seeds=1", "--epochs=5"], False),
        ("out_of_distribution", [], True),
        ("noisy_labels", ["--epochs=12"], False),
        ("mixture_density", ["--epochs=25"], True),
        ("neural_hmm", ["--epochs=10"], True),
    ],
)
def test_examples_print_a_figure_beside_a_baseline(script, arguments, wins, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(ROOT / f"examples/{script}.py")
    first, second, *_ = map(float, re.findall(r"-?\d+\.\d+", capsys.readouterr().out))
    assert first > second if wins else min(first, second) > 0.3


def test_the_asymptotics_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--fits=500", f"--figure={tmp_path}/figure.png"])
    runpy.run_path(ROOT / "examples/asymptotics.py")
    assert 92 < float(re.findall(r"coverage (\S+)%", capsys.readouterr().out)[-1]) < 98
    assert (tmp_path / "figure.png").stat().st_size > 10_000


def test_gpu_check_dry_run(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    hidden = ["hmmlearn", "statsmodels", "matplotlib", "lightning", "safetensors"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    log = tmp_path / "new" / "results.log"
    output = run("scripts/gpu_check.py", "--dry-run", "--workers=1", f"--output={log}")
    rows = re.findall(r"K=2 full, separated: .* \| (\S+) \|", output)
    assert len(rows) == 4 and max(map(float, rows)) - min(map(float, rows)) < 1e-3
    assert log.read_text() == output and re.search(r"\d+ passed", output)


def test_gpu_check_runs_every_file_that_has_tests_for_a_gpu():
    marked = re.compile(r"mark\.gpu\b|(def test_|fixture.*\ndef )\w+\([^)]*\bdevice\b")
    files = [path for path in ROOT.glob("tests/test_*.py") if marked.search(path.read_text())]
    names = {path.stem.removeprefix("test_") for path in files}
    assert names - {"programs"} == set(gpu_check.GPU_TESTS)


def test_gpu_check_shows_failures_although_pytest_dies(tmp_path, monkeypatch):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_absent.py").write_text("import a_missing_package")
    (tmp_path / "tests/test_fatal.py").write_text(
        "import os, pytest\n"
        "pytestmark = pytest.mark.gpu\n"
        "def test_wrong(): assert 6 * 7 == 41\n"
        "def test_crash(): os._exit(1)\n"
    )
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "GPU_TESTS", ["absent", "fatal"])
    environment, output = os.environ | {"PYTHONPATH": str(ROOT / "scripts")}, bytearray()
    command = gpu_check.command("tests", False, "0")
    assert gpu_check.run(command, environment, 100, output.extend) == "failed"
    assert b"No module named 'a_missing_package'" in output and b"(6 * 7) == 41" in output


def test_gpu_check_ends_a_part_that_hangs():
    command = [sys.executable, "-c", "import time; time.sleep(100)"]
    assert gpu_check.run(command, dict(os.environ), 0.2, print) == "ran out of time"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(SNIPPET.findall(page.read_text())), {"__name__": "snippets"})
