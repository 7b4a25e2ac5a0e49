"""How to install an optional part. The package is on no index, so its own name cannot be given to pip."""

import re
import shlex
from importlib.metadata import requires


def install_hint(*extras: str) -> str:
    """A command that names the extras' packages themselves, and so works however driftmatrix was installed."""
    declared = (re.fullmatch(r"(.+?) *; extra == ['\"](.+)['\"]", line) for line in requires("driftmatrix") or ())
    packages = dict.fromkeys(found[1] for found in declared if found and found[2] in extras)
    return f"Run: {shlex.join(['pip', 'install', *packages])}"
