"""The manual's pages, and the code in them."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.cells import ROOT

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"]


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", Path(ROOT, page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [text for named, text in found if named == language]


def commands(page):
    return "".join(blocks(page, "sh")).splitlines()


def filled(text, placeholders):
    for name, value in placeholders.items():
        text = re.sub(rf"\b{re.escape(name)}\b", str(value), text)
    return text


def run(command, folder, placeholders=None):
    """Runs a line as a reader would. It must exit 0, unless it ends in a comment such as `# exits 1`."""
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    words = ["sh", "-c", filled(command, placeholders or {})]
    done = subprocess.run(words, cwd=folder, env=os.environ | path, capture_output=True, text=True)
    wanted = re.search(r"# exits (\d+)$", command)
    assert done.returncode == (int(wanted[1]) if wanted else 0), f"{command}\n{done.stdout}\n{done.stderr[-1500:]}"
    return done


def shows(printed, shown):
    """Whether a page's sample is part of what was printed. The size of an error differs between processors."""

    def words(text):
        return re.sub(r"[\d.,]+ times", "N times", " ".join(text.split()))

    return words(shown) in words(printed)
