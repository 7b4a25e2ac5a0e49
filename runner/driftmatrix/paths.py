"""Where the bundled files are, and how users' paths are written down."""

import os
import re
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
HELD = "held:"
"""Starts the name of what the caller of `driftmatrix.check` holds: its model object, or that object's adapter."""
HELD_FOLDER = "DRIFTMATRIX_CALLER"
"""The environment variable with the folder in which that caller listens, and has saved the object's weights."""


def bundled(folder: str) -> Path:
    """`conf` or `matrices`: in the checkout when run from one, and otherwise inside the package."""
    inside = PACKAGE / folder
    return inside if inside.is_dir() else PACKAGE.parents[1] / folder


def local(path: str) -> Path:
    """A path from a config, ready to open."""
    if path.startswith(HELD) and (folder := os.environ.get(HELD_FOLDER)):
        return Path(folder, path.removeprefix(HELD))
    return Path(path).expanduser() if path.startswith("~/") or path == "~" else Path(path)


def without_home(text: str) -> str:
    """`text` with the home folder written as `~`, since records are shared."""
    home = str(Path.home())
    if len(home) < 2:
        return text
    return re.sub(rf"(?<![\w.~-]){re.escape(home)}(?![\w.-])", "~", text)
