"""Where the bundled files are, and how users' paths are written down."""

import re
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def bundled(folder: str) -> Path:
    """`conf` or `matrices`: in the checkout when run from one, and otherwise inside the package."""
    inside = PACKAGE / folder
    return inside if inside.is_dir() else PACKAGE.parents[1] / folder


def local(path: str) -> Path:
    """A path from a config, ready to open."""
    return Path(path).expanduser() if path.startswith("~/") or path == "~" else Path(path)


def without_home(text: str) -> str:
    """`text` with the home folder written as `~`, since records are shared."""
    home = str(Path.home())
    if len(home) < 2:
        return text
    return re.sub(rf"(?<![\w.~-]){re.escape(home)}(?![\w.-])", "~", text)
