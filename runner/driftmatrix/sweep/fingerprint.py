"""A hash of the weights, files and programs that a cell reads, by which a resumed run sees that one has changed."""

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from itertools import pairwise
from pathlib import Path

from driftmatrix.checkpoint.folders import stamp
from driftmatrix.checkpoint.locate import locate
from driftmatrix.paths import local
from driftmatrix.plan.cell import Cell, digest
from driftmatrix.plan.checks import source_of
from driftmatrix.plan.plugins import engine_source
from driftmatrix.plan.route_options import EngineOptions
from driftmatrix.plan.weights import checkpoint_of, earlier_of
from driftmatrix.prompts.sources import prompt_path
from driftmatrix.secret import marks, unsealed
from driftmatrix.textfile import read_lines

AFRESH = "DRIFTMATRIX_AFRESH"
"""An environment variable with a token that enters every fingerprint, for a live that may change unseen."""
_REDIRECTION = re.compile(r">+\s*\S+")  # a file that a shell command writes
_PICTURE = re.compile(
    r'"(?:[^"\\\x00-\x1f]|\\u[0-9a-f]{4}|\\/){1,400}\.(?:png|jpe?g|webp|gif|bmp|tiff?)"', re.IGNORECASE
)
_SMALL = 2**26  # bytes: up to this a file is known by its contents, and beyond by its size and time


def fingerprints(cells: Sequence[Cell]) -> list[str]:
    revision, contents = cache(lambda *model: locate(*model).revision), cache(_contents)
    programs = cache(lambda *key: [_contents(path, True) for path in _programs(*key)])
    engines = cache(lambda engine: [_contents(path, True) for path in _engine_files(engine)] + _installed(engine))

    pictures = cache(_pictures)

    def of(cell: Cell) -> str:
        command = unsealed(cell.prefill.command or ())
        named = (cell.file, cell.trainer_file, cell.kv.ids, cell.kv.blocks, cell.activation_map, *command)
        read = [contents(local(name), name == cell.file) for name in named if isinstance(name, str)]
        prompts = contents(prompt_path(cell.prompts), False)
        run = programs(command, cell.prefill.backend)
        read += [source_of(cell).revision] if cell.quant.source else []
        read += _other_weights(cell) if cell.adapter or cell.earlier else []
        read += [*pictures(prompt_path(cell.prompts)), *(pictures(local(cell.file or "")) if cell.recorded else ())]
        read += [*marks(cell), *filter(None, [os.environ.get(AFRESH)])]
        return digest([revision(cell.model, cell.model_revision), prompts, *read, *run, *engines(cell.engine)])

    return list(map(of, cells))


def _pictures(file: Path) -> list[str | None]:
    """A hash of the pictures that a prompt file or a log names by path, if it names any."""
    with suppress(ValueError, OSError):
        if file.suffix.lower() not in (".py", ".safetensors", ".pt", ".parquet"):
            names = sorted({name for line in read_lines(file) for name in _PICTURE.findall(line)})
            paths = (file.parent / str(json.loads(name)).removeprefix("file://") for name in names)
            return [digest(found)] if (found := list(filter(None, (_contents(path, False) for path in paths)))) else []
    return []


def _other_weights(cell: Cell) -> list[str]:
    own = checkpoint_of(cell)
    return [(one.adapter or one).revision for one in (own, *earlier_of(cell, own).values())]


def _programs(command: Sequence[str], backend: str | None) -> Iterator[Path]:
    """What a producer runs or reads without giving its path as an argument of its own: a program on PATH, one behind
    `env` or `sh -c`, the file in `--option=FILE`, the module in `python -m`, and the package of a compiler."""
    words = [word for argument in command for word in _REDIRECTION.sub("", argument).split()]
    for word in words:
        path = local(word.rpartition("=")[2].strip("'\""))
        if "/" not in word and (found := shutil.which(word)):
            yield Path(found)
        elif word not in command or "=" in word:
            yield from [path] if _contents(path, False) else []
    modules = [name for flag, name in pairwise(words) if flag == "-m"]
    modules += [point.module for point in entry_points(group="torch_dynamo_backends", name=backend)] if backend else []
    for module in modules:
        yield from _package(module)


def _package(module: str) -> Iterator[Path]:
    if module and (spec := PathFinder.find_spec(module.partition(".")[0], [str(Path.cwd()), *sys.path])):
        yield from map(Path, spec.submodule_search_locations or filter(None, [spec.origin]))


def _engine_files(engine: EngineOptions) -> Iterator[Path]:
    """The engine's package; or its file, with the modules and packages beside it. And any file that an option names."""
    if engine.name and not engine.is_held:
        source = engine_source(engine.name).rpartition(":")[0]
        if source.endswith(".py"):
            folder = local(source).parent
            yield from sorted([*folder.glob("*.py"), *(path.parent for path in folder.glob("*/__init__.py"))])
        else:
            yield from _package(source)
    yield from (
        local(value)
        for _, value in unsealed(engine.options)
        if isinstance(value, str) and _contents(local(value), False)
    )


def _installed(engine: EngineOptions) -> list[str | None]:
    """The names and versions of the packages that the engine's interpreter has."""
    if not engine.name:
        return []
    python = shutil.which(str(local(engine.python))) if engine.python else sys.executable
    found = Path(python).absolute().parents[1].glob("lib*/python*/*-packages/*.dist-info") if python else ()
    return [digest(sorted(path.name for path in found))]


def _contents(path: Path, may_be_folder: bool) -> str | None:
    try:
        if may_be_folder and path.is_dir():
            return stamp([inner for inner in path.rglob("*") if inner.is_file() and inner.suffix != ".pyc"])
        if not path.is_file():
            return None
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.stat().st_size <= _SMALL else stamp([path])
    except OSError:  # an argument of a command that is no path at all
        return None
