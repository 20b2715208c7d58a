"""The manual's code runs as it is written, and its links lead somewhere."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from mlir_rl.evaluation.comparison import standings
from mlir_rl.evaluation.runs import runs_in
from tests.support import FORMATS

CLONE = Path(__file__).parent.parent
PAGES = [CLONE / "README.md", *sorted((CLONE / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", (CLONE / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "commands"),
    [
        ("README.md", "mlir-rl "),
        ("docs/tutorial-matmul.md", ""),
        ("docs/tutorial-agent.md", ""),
        ("docs/language-models.md", ""),
        ("docs/offline-data.md", ""),
        ("docs/evaluation.md", ()),
    ],
    ids=lambda each: Path(each).stem if ".md" in each else "",
)
def test_the_code_of_a_page_runs(page, commands, tmp_path):
    """First the shell's lines that start with `commands`, and then the Python as one script."""
    for name in ("examples", "leaderboard", "measurements"):
        (tmp_path / name).symlink_to(CLONE / name)
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    lines = [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith(commands)]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for line in (*lines, "python page.py"):
        done = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, (line, done.stderr)
    assert done.stdout


def test_the_query_of_the_cache_gives_speedups():
    (query,) = blocks("docs/cache.md", "sql")
    with closing(sqlite3.connect(f"{(FORMATS / 'cache-v1.sqlite').as_uri()}?immutable=1", uri=True)) as database:
        assert {schedule: speedup for _, schedule, speedup in database.execute(query)}["v1"] == 1


def test_the_leaderboard_shows_the_mean_of_every_file():
    shown = re.findall(r"\[([\d.]+)\]\(\.\./leaderboard/(.*?)\)", (CLONE / "docs/leaderboard.md").read_text())
    means = {path.name: standings(runs_in([path]))[0].speedup.geomean for path in (CLONE / "leaderboard").iterdir()}
    assert {name: figure for figure, name in shown} == {name: f"{mean:.1f}" for name, mean in means.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings], (
                path,
                anchor,
            )
