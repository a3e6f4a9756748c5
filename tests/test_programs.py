"""The example, the scripts and every Python snippet in the docs run."""

import re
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
