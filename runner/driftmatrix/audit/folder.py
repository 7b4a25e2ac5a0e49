"""What one run's folder holds, read and checked, with the home folder written as `~` and no secrets."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

from driftmatrix.audit.packed import Packed
from driftmatrix.errors import InputError
from driftmatrix.paths import without_home
from driftmatrix.plan.route_options import goes_to_live
from driftmatrix.records import store
from driftmatrix.records.store import Damaged
from driftmatrix.records.types import PlanFile
from driftmatrix.secret import PLACEHOLDER, secrets_in, struck
from driftmatrix.secret.finding import replace_secrets

T = TypeVar("T")

_NUMBERS = ("kv_map", "prompt_ids", "ids", "step_error", "step_floor", "first_logprobs")
"""Fields that are not searched for paths. They are most of a record, and hold only numbers."""


@dataclass(frozen=True)
class Folder:
    path: Path
    plan: PlanFile | Damaged | None
    records: list[Packed | Damaged]
    history: list[Packed | Damaged]

    @property
    def label(self) -> str:
        return without_home(str(self.path))

    @cached_property
    def reused(self) -> frozenset[str]:
        return frozenset(self.plan["reused"] if isinstance(self.plan, dict) else ())


def read_folder(given: Path) -> Folder:
    path, name = given.resolve(), without_home(str(given))
    mend = "Give the folder of a run: its `out`, which holds plan.json and records/."
    try:
        if not path.is_dir():
            raise InputError(f"{name} {'is not a folder' if path.exists() else 'does not exist'}. {mend}")
        plan, records, history = store.read_plan(path), store.record_paths(path), store.history_paths(path)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}. {mend}") from None
    if plan is None and not records:
        raise InputError(f"{name} holds neither a plan nor records. {mend}")

    def read(file: Path) -> Packed | Damaged:
        record = _shareable(store.read_record(file))
        return record if isinstance(record, Damaged) else Packed(record)

    return Folder(path, _shareable(plan), list(map(read, records)), list(map(read, history)))


def _shareable(data: T) -> T:
    """A plan or a record without the home folder's path, and without the secrets that an earlier release stored in it.

    This comes first, since a wrapped or escaped text cannot be found.
    """
    if not isinstance(data, dict):
        return data
    given = [(key, value) for one in data.get("cells", [data]) for key, value in one["cell"].items() if value]
    secrets = {secret for key, value in given if goes_to_live(key) for secret in secrets_in(key, value)}
    home = str(Path.home())

    def cleaned(node: Any) -> Any:
        if isinstance(node, str):
            node = struck(node, secrets, PLACEHOLDER) if secrets else node
            return without_home(node) if home in node else node
        if isinstance(node, dict):
            return {key: value if key in _NUMBERS else cleaned(sealed(key, value)) for key, value in node.items()}
        return list(map(cleaned, node)) if isinstance(node, list) else node

    def sealed(key: str, value: Any) -> Any:
        return replace_secrets(key, value, lambda _secret: PLACEHOLDER) if secrets and goes_to_live(key) else value

    return cast(T, cleaned(data))
