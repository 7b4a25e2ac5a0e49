"""A run's folder: `plan.json`, one file per cell in `records/`, and replaced records in `history/`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from driftmatrix.records import schemas
from driftmatrix.records.ownership import claim
from driftmatrix.records.types import PlanFile, Record
from driftmatrix.records.upgrade import upgraded


class StoreError(OSError):
    """The run's folder cannot be written. What it held is as it was."""


@dataclass(frozen=True)
class Damaged:
    """A file that should hold a record or a plan and does not."""

    path: Path
    reason: str


@contextmanager
def replacing(path: Path, listed: bool = False) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` in one step, so that no reader sees half a file.

    A file with a name that a user's file may have too is `listed` as ours.
    """
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            if listed:
                claim(path, scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(
            f"cannot write {path}: {error.strerror or error}. Finished records are intact; "
            "free some space or mend the folder, then run the same command again."
        ) from None


def write_text(path: Path, text: str, listed: bool = False) -> None:
    with replacing(path, listed) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def record_path(out: Path, cell_id: str) -> Path:
    return out / "records" / f"{cell_id}.json"


def record_paths(out: Path) -> list[Path]:
    return sorted(path for path in (out / "records").glob("*.json") if not path.name.startswith("."))


def write_record(out: Path, record: Record) -> None:
    _write(record_path(out, record["id"]), "record", record)


def read_record(path: Path) -> Record | Damaged:
    return cast(Record | Damaged, _read(path, "record"))


def write_plan(out: Path, plan: PlanFile) -> None:
    _write(out / "plan.json", "plan", plan)


def read_plan(out: Path) -> PlanFile | Damaged | None:
    path = out / "plan.json"
    return cast(PlanFile | Damaged, _read(path, "plan")) if path.exists() else None


def retire(out: Path, path: Path) -> None:
    """Moves a record to `history/`, as `<cell id>.<attempt>.json`."""
    history = out / "history"
    history.mkdir(exist_ok=True)
    attempt = 1
    while (target := history / f"{path.stem}.{attempt}.json").exists():
        attempt += 1
    path.rename(target)


def history_paths(out: Path) -> list[Path]:
    return sorted((out / "history").glob("*.json"))


def _write(path: Path, kind: schemas.Kind, data: object) -> None:
    schemas.check(kind, data)
    write_text(path, json.dumps(data, ensure_ascii=False, allow_nan=False) + "\n")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _read(path: Path, kind: schemas.Kind) -> Any:
    try:
        data = json.loads(path.read_bytes(), parse_constant=_refuse_constant)
        schemas.check_stored(kind, data)
    except json.JSONDecodeError as error:
        return Damaged(path, f"it is not whole JSON ({error})")
    except (OSError, ValueError, RecursionError) as error:
        return Damaged(path, str(error))
    return upgraded(kind, data)
