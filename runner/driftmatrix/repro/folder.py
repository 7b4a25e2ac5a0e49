"""Writes the reproducer's files."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import jinja2
from safetensors.torch import save_file

from driftmatrix.audit.text import markdown, one_line
from driftmatrix.errors import InputError
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.route_options import ROUTE_KEYS
from driftmatrix.records.ownership import is_taken, refuse_taken
from driftmatrix.records.store import replacing, write_text
from driftmatrix.records.types import Record, RequestRecord
from driftmatrix.repro.module import ModuleCase
from driftmatrix.repro.rerun import as_prompt_file, described
from driftmatrix.repro.shrink import Workload
from driftmatrix.verdict import VERDICTS

PROMPTS = "prompts.jsonl"
_OWN = ("README.md", "repro.json", PROMPTS, "module.safetensors", "test_module.py")


@dataclass(frozen=True)
class Reproducer:
    record: Record
    """The record of the smallest run that failed."""
    cell: Cell
    command: str
    original: Workload | None
    workload: Workload | None
    reruns: int
    note: str
    """How far the shrinking got."""
    can_rerun: bool
    module: ModuleCase | None = None


def check_folder(out: Path) -> None:
    """An earlier reproducer is replaced, unless the user has edited it, as by putting a kernel into its test."""
    if out.exists() and not out.is_dir():
        raise InputError(f"out={out}: it is a file. Choose a folder.")
    refuse_taken(out, filter(is_taken, (out / name for name in _OWN)))


def worst_request(record: Record) -> RequestRecord | None:
    def rank(request: RequestRecord) -> tuple[int, bool, bool]:
        return VERDICTS.index(request["verdict"]), not request["operators"], request["tokens_equal"] is not False

    return min(record["requests"], key=rank, default=None)


def write_reproducer(out: Path, found: Reproducer) -> None:
    record, cell, request = found.record, found.cell, worst_request(found.record)
    check_folder(out)  # shrinking may have taken hours
    for name in _OWN:
        (out / name).unlink(missing_ok=True)
    if found.workload:
        write_text(out / PROMPTS, as_prompt_file(found.workload.prompts), listed=True)
    if found.module:
        with replacing(out / "module.safetensors", listed=True) as scratch:
            save_file(found.module.tensors, scratch, {"module": found.module.path})
        write_text(out / "test_module.py", _rendered("test_module.py.j2", module=found.module), listed=True)
    prompts = [list(ids) for ids in found.workload.prompts] if found.workload else []
    data = {
        "schema_version": 1,
        "prompt_ids": request["prompt_ids"] if request else next(iter(prompts), []),
        "output_ids": request["live"]["ids"] if request else [],
        "prompts": prompts,
        "cell": cell.values(),
        **{key: dict(record)[key] for key in ("verdict", "stage", "cause", "operator", "finding")},
        "command": found.command,
        "reruns": found.reruns,
    }
    write_text(out / "repro.json", json.dumps(data, ensure_ascii=False) + "\n", listed=True)
    revision = record["provenance"]["revision"]
    readme = _rendered(
        "README.md.j2",
        record=record,
        cell=cell,
        command=found.command,
        note=found.note,
        can_rerun=found.can_rerun,
        module=found.module,
        original=found.original and described(found.original),
        workload=found.workload and described(found.workload),
        title=_title(record, cell),
        request=request,
        model=f"{cell.model}, revision {revision[:12]}"
        if revision and not revision.startswith("files-")
        else cell.model,
        live=" ".join([ROUTE_KEYS[cell.route].label, *filter(None, [cell.engine.name, cell.server.name, cell.file])]),
        packages=", ".join(f"{name} {version}" for name, version in record["provenance"]["packages"].items()),
        exit_code=3 if record["verdict"] in ("error", "inconclusive") else 1,
        fence="`" * max([3, *(len(run) + 1 for run in re.findall("`+", found.command))]),
    )
    write_text(out / "README.md", readme, listed=True)


def _title(record: Record, cell: Cell) -> str:
    if record["verdict"] != "drift":
        kinds = {"error": "A request fails", "inconclusive": "An error is near the bound of rounding"}
        return f"{kinds.get(record['verdict'], 'The output differs from transformers by rounding')} on {cell.model}"
    cause = f" ({record['cause']})" if record["cause"] not in (None, "unexplained") else ""
    return f"{record['operator'] or 'The output'} is wrong by more than rounding on {cell.model}{cause}"


def _rendered(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": markdown, "quoted": lambda text: one_line(json.dumps(text, ensure_ascii=False))}
    return environment.get_template(template).render(values)
