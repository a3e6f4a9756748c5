"""The example, the scripts and every Python snippet in the docs run."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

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


def test_gpu_check_dry_run():
    pytest.importorskip("triton")
    rows = re.findall(
        r"K=2 full, separated: .* \| (\S+) \|", run("scripts/gpu_check.py", "--dry-run")
    )
    assert len(rows) == 4 and max(map(float, rows)) - min(map(float, rows)) < 1e-3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(SNIPPET.findall(page.read_text())), {"__name__": "snippets"})
