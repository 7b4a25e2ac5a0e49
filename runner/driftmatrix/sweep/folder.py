"""The run's folder: choosing it, holding it, and finding what is left to do in it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from driftmatrix.audit.formats import audit_paths, looks_like_audit
from driftmatrix.errors import InputError
from driftmatrix.plan.cell import Cell, digest
from driftmatrix.records import store
from driftmatrix.records.ownership import is_taken, refuse_taken
from driftmatrix.records.provenance import version_of
from driftmatrix.records.types import PlanFile, PlannedCell, Record
from driftmatrix.sweep.fingerprint import fingerprints
from driftmatrix.verdict import Gate

_COMPUTING = ("torch", "transformers", "onnxruntime", "openvino")
"""Packages whose version can change a result."""
_FOLDERS = {
    "records": ("[!.]*.json", r"[0-9a-f]{16}\.json"),
    ".jobs": ("*", r"\d+\.json|slot-\d+\.lock|\w+\.progress|\..*\.part"),
}
"""The folders in which a run moves or deletes files: which files those are, and how its own are named."""


def planned_cells(cells: Sequence[Cell]) -> dict[Cell, PlannedCell]:
    """A cell's id covers its config, and its fingerprint the weights, files and programs that it reads."""
    return {
        cell: {"id": digest(values := cell.values()), "fingerprint": fingerprint, "cell": values}
        for cell, fingerprint in zip(cells, fingerprints(cells), strict=True)
    }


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
    """The system drops the lock when this process ends, however it ends. Bad input leaves no empty folder behind."""
    made = [path for path in (out, *out.parents) if not path.exists()]
    lock = FileLock(out / ".lock")
    try:
        refuse_taken(out, _in_the_way(out))
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"out={out}: another run is using this folder. Wait for it, or choose another out.") from None
    except OSError as error:
        raise InputError(f"out={out}: cannot write there ({error.strerror}). Choose another folder.") from None
    try:
        yield
    except InputError:
        with suppress(OSError):  # an engine, or the user, may have put something there meanwhile
            if made:
                (out / ".lock").unlink(missing_ok=True)
            for path in made:
                path.rmdir()
        raise
    finally:
        lock.release()


def _in_the_way(out: Path) -> Iterator[Path]:
    """The user's files that a run into `out` would replace, move or delete."""
    plan = store.read_plan(out)
    if isinstance(plan, store.Damaged) or (out / "plan.json").is_symlink():
        yield out / "plan.json"
    yield from (
        path for path in audit_paths(out).values() if is_taken(path, lambda one: bool(plan) and looks_like_audit(one))
    )
    if (lock := out / ".lock").is_symlink() or (lock.exists() and lock.stat().st_size):
        yield lock
    for name, (touched, ours) in _FOLDERS.items():
        if (out / name).exists() and not (out / name).is_dir():
            yield out / name
        yield from (path for path in (out / name).glob(touched) if not re.fullmatch(ours, path.name))


@contextmanager
def provisional(out: Path, plan: PlanFile) -> Iterator[None]:
    """Writes the plan and removes the audit files, which would speak of records that are about to be replaced.

    If the input turns out to be bad, the folder is put back as it was.
    """
    paths = [*audit_paths(out).values(), out / "plan.json"]
    before = {path: path.read_bytes() for path in paths if path.is_file()}
    for path in paths[:-1]:
        path.unlink(missing_ok=True)
    store.write_plan(out, plan)
    try:
        yield
    except InputError:
        paths[-1].unlink()
        for path, content in before.items():
            with store.replacing(path) as scratch:
                scratch.write_bytes(content)
        raise


def finished_record(out: Path, planned: PlannedCell, gate: Gate = "noise") -> Record | None:
    """The cell's record, unless it has to be run again."""
    record = _earlier(out, planned)
    return None if isinstance(record, store.Damaged) or (record and _outdated(record, planned, gate)) else record


def why_again(out: Path, planned: PlannedCell, gate: Gate) -> str | None:
    """Why the cell's record cannot be taken over. None if it can, or if there is none."""
    if (record := _earlier(out, planned)) is None or isinstance(record, store.Damaged):
        return None if record is None else "the record is damaged"
    return _outdated(record, planned, gate)


def _outdated(record: Record, planned: PlannedCell, gate: Gate) -> str | None:
    packages = record["provenance"]["packages"]
    changed = [name for name in _COMPUTING if name in packages and packages[name] != version_of(name)]
    reasons = {
        "the last run ended in an error": record["verdict"] == "error",
        "".join(f"{name} was {packages[name]}, and is now {version_of(name)}" for name in changed[:1]): changed,
        "the weights, prompts, files or programs have changed": record["fingerprint"] != planned["fingerprint"],
        f"gate={gate} needs near ties to be decoded": gate != "noise"
        and "first differences" in record["provenance"]["precision"],
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _earlier(out: Path, planned: PlannedCell) -> Record | store.Damaged | None:
    """One that was set aside under an earlier plan counts too."""
    paths = (store.record_path(out, planned["id"]), _aside(out) / f"{planned['id']}.json")
    return next((store.read_record(path) for path in paths if path.exists()), None)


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
