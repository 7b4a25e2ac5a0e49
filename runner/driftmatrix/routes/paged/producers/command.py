"""Prefills with the user's own program: `PROGRAM ARGS... REQUEST.json KV.safetensors`, once for each prompt."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from driftmatrix.errors import InputError, RouteError
from driftmatrix.judge.tokens import first_edit
from driftmatrix.kv.dumps.scaled_file import open_scaled
from driftmatrix.kv.file import read_kv_file
from driftmatrix.kv.spool import Spool
from driftmatrix.paths import local
from driftmatrix.plan.cell import Cell
from driftmatrix.secret import scrubbed, unsealed
from driftmatrix.session import Session
from driftmatrix.trace import Prefilled
from driftmatrix.wording import words


def _arguments(cell: Cell) -> list[str]:
    """Configs hold the home folder as `~`, also in an argument such as `--weights=~/model`."""
    home = str(Path.home())
    return [
        str(local(word)) if word.startswith("~") else word.replace("=~/", f"={home}/")
        for word in unsealed(cell.prefill.command or ())
    ]


def check(cell: Cell) -> None:
    if not shutil.which(program := _arguments(cell)[0]):
        raise InputError(
            f"prefill.command: no program named {scrubbed(program)!r}. Give the program and each argument as an item "
            "of a list, as in 'prefill.command=[python,my_prefill.py]'."
        )


@dataclass(frozen=True)
class CommandProducer:
    cell: Cell
    session: Session

    @property
    def precision(self) -> str:
        return f"{self.cell.prefill.precision} (as claimed)"

    def prefill(self, prompts: Sequence[Sequence[int]]) -> list[Prefilled]:
        return [self._one(tuple(ids)) for ids in prompts]

    def _one(self, ids: tuple[int, ...]) -> Prefilled:
        cell, weights = self.cell, self.session.weights
        with tempfile.TemporaryDirectory(dir=self.session.out.resolve(), prefix=".command-") as name:
            request, result = Path(name, "request.json"), Path(name, "kv.safetensors")
            checkpoint = weights.checkpoint
            asked = {
                "model": cell.model if checkpoint.on_hub else str(checkpoint.path),
                "revision": checkpoint.revision if checkpoint.on_hub else None,
                "input_ids": ids,
                "width": cell.width,
                "padding": cell.padding,
                "precision": cell.prefill.precision,
                "device": cell.prefill.device,
            } | ({"adapter": str(weights.adapter.weights.parent.resolve())} if weights.adapter else {})
            request.write_text(json.dumps(asked), encoding="utf-8")
            self._run([*_arguments(cell), str(request), str(result)])
            if not result.is_file():
                raise RouteError("prefill.command wrote no KV file. It must write the path in its last argument.")
            dump = read_kv_file(open_scaled(result), weights.shape, str(asked["model"]))
            if dump.ids != ids:
                raise RouteError(f"prefill.command's KV file is for other tokens: {words(first_edit(ids, dump.ids))}.")
            return Prefilled(Spool(self.session.out, dump.kv), dump.last_logits, unread=dump.unread)

    def _run(self, arguments: list[str]) -> None:
        with tempfile.TemporaryFile(dir=self.session.out) as log:
            process = psutil.Popen(arguments, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            try:
                failure = (code := process.wait(self.cell.prefill.timeout)) and f"exited with {code}"
            except psutil.TimeoutExpired:
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.Error):
                        member.kill()
                process.wait()
                failure = f"ran past prefill.timeout={self.cell.prefill.timeout:g} seconds and was stopped"
            if failure:
                log.seek(max(0, log.seek(0, 2) - 2**16))
                said = scrubbed(log.read().decode(errors="replace"))[-1500:].strip()
                raise RouteError(f"prefill.command {failure}" + (f": {said}" if said else "."))


def make(cell: Cell, session: Session) -> CommandProducer:
    return CommandProducer(cell, session)
