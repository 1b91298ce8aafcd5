"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import clean_environment

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, server, tmp_path):
    program = "\n".join(EXAMPLE.findall(page.read_text())).replace("127.0.0.1:7411", server.address)
    for module in ("torch", "gymnasium", "minari", "stable_baselines3", "tensordict"):
        if re.search(rf"import {module}|{module} import|\.{module}\(", program):
            pytest.importorskip(module)
    folder = tmp_path / "empty"
    folder.mkdir()
    (folder / "example.py").write_text(program)
    command = [sys.executable, "example.py"]
    result = subprocess.run(
        command, cwd=folder, env=clean_environment(), capture_output=True, text=True, timeout=200
    )
    assert result.returncode == 0, result.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
