"""Where a record was made. It is shared, so it holds no secrets, environment values or home paths."""

import platform
import re
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from driftmatrix.records.types import Provenance

_PACKAGES = ("driftmatrix", "torch", "transformers", "tokenizers", "safetensors", "numpy", "hydra-core")


@cache
def version_of(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


@cache
def _cpu() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return match[1]
    return platform.processor() or platform.machine()


def this_machine(*more_packages: str) -> Provenance:
    """The part that is known before a cell runs."""
    return {
        "revision": None,
        "packages": {name: version for name in (*_PACKAGES, *more_packages) if (version := version_of(name))},
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu(),
        "devices": {},
        "threads": None,
        "precision": {},
        "server": {},
    }
