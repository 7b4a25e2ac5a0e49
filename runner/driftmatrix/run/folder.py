"""The run's folder: choosing it, holding it, and finding what is left to do in it."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from driftmatrix.checkpoint.locate import locate, stamp
from driftmatrix.errors import InputError
from driftmatrix.paths import local
from driftmatrix.plan.cell import Cell, digest
from driftmatrix.prompts.sources import prompt_path
from driftmatrix.records import store
from driftmatrix.records.provenance import scrubbed
from driftmatrix.records.types import PlanFile, PlannedCell

_SMALL = 2**26  # bytes: up to this a file is known by its contents, and beyond by its size and time


def planned_cells(cells: Sequence[Cell]) -> dict[Cell, PlannedCell]:
    """A cell's id covers its config, and its fingerprint the weights and files that it reads."""
    revision, contents = cache(lambda *model: locate(*model).revision), cache(_contents)
    planned: dict[Cell, PlannedCell] = {}
    for cell in cells:
        named = (cell.file, cell.kv_ids, cell.kv_blocks, *(cell.prefill_command or ()))
        read = [contents(local(name), name == cell.file) for name in named if isinstance(name, str)]
        prompts = contents(prompt_path(cell.prompts), False)
        fingerprint = digest([revision(cell.model, cell.model_revision), prompts, *read])
        values = cell.values()
        planned[cell] = {"id": digest(values), "fingerprint": fingerprint, "cell": values}
    return planned


def _contents(path: Path, may_be_folder: bool) -> str | None:
    try:
        if may_be_folder and path.is_dir():
            return stamp([inner for inner in path.rglob("*") if inner.is_file()])
        if not path.is_file():
            return None
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.stat().st_size <= _SMALL else stamp([path])
    except OSError:  # an argument of a command that is no path at all
        return None


def shareable(planned: PlannedCell) -> PlannedCell:
    """As it may be written down: a command's arguments can hold a secret that the shell put there."""
    command = planned["cell"].get("prefill.command")
    if not isinstance(command, list):
        return planned
    return {**planned, "cell": {**planned["cell"], "prefill.command": [scrubbed(str(word)) for word in command]}}


def default_folder(name: str, cells: Sequence[PlannedCell] = ()) -> Path:
    """A new folder under outputs/, unless the latest run of this very plan was cut short."""
    for earlier in sorted(Path("outputs").glob("*/plan.json"), reverse=True) if cells else ():
        plan = store.read_plan(earlier.parent) if earlier.parent.name.startswith(f"{name}-") else None
        if isinstance(plan, dict) and [cell["id"] for cell in plan["cells"]] == [cell["id"] for cell in cells]:
            if len(store.record_paths(earlier.parent)) < len(cells):
                return earlier.parent
            break
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    return next(path for n in count() if not (path := Path("outputs", f"{stem}-{n}" if n else stem)).exists())


@contextmanager
def holding(out: Path) -> Iterator[None]:
    """The system drops the lock when this process ends, however it ends. Bad input leaves no new folder behind."""
    made = next((path for path in reversed([out, *out.parents]) if not path.exists()), None)
    lock = FileLock(out / ".lock")
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"out={out}: another run is using this folder. Wait for it, or choose another out.") from None
    except OSError as error:
        raise InputError(f"out={out}: cannot write there ({error.strerror}). Choose another folder.") from None
    try:
        yield
    except InputError:
        if made:
            shutil.rmtree(out, ignore_errors=True)
            for parent in out.parents:
                if parent.is_relative_to(made) and not any(parent.iterdir()):
                    parent.rmdir()
        raise
    finally:
        lock.release()


@contextmanager
def provisional(out: Path, plan: PlanFile) -> Iterator[None]:
    """Writes the plan, and takes it back if the input turns out to be bad."""
    store.write_plan(out, plan)
    try:
        yield
    except InputError:
        (out / "plan.json").unlink()
        raise


def is_finished(out: Path, planned: PlannedCell) -> bool:
    """A record that was set aside under an earlier plan counts too."""
    for path in (store.record_path(out, planned["id"]), _aside(out) / f"{planned['id']}.json"):
        if path.exists():
            record = store.read_record(path)
            return (
                isinstance(record, dict)
                and record["verdict"] != "error"
                and record["fingerprint"] == planned["fingerprint"]
            )
    return False


def make_room(out: Path, planned: Sequence[PlannedCell], pending: Sequence[PlannedCell]) -> int:
    """Deletes nothing. Records to be redone go to history/, and those outside this plan to set-aside/, from where a
    later plan takes them back. Returns how many were set aside."""
    wanted, redone = {cell["id"] for cell in planned}, {cell["id"] for cell in pending}
    (out / "records").mkdir(exist_ok=True)
    for path in _aside(out).glob("*.json"):
        if path.stem in wanted and not store.record_path(out, path.stem).exists():
            path.rename(store.record_path(out, path.stem))
    moved = 0
    for path in store.record_paths(out):
        if path.stem in redone:
            store.retire(out, path)
        elif path.stem not in wanted:
            _aside(out).mkdir(exist_ok=True)
            if (target := _aside(out) / path.name).exists():
                store.retire(out, target)
            path.rename(target)
            moved += 1
    return moved


def _aside(out: Path) -> Path:
    return out / "set-aside"
