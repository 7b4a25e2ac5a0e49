"""Runs cells, and the command line, inside the test's process. `spawn` runs the command line as a user does."""

import inspect
import io
import json
import pickle
import subprocess
import sys
import tempfile
from collections import deque
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from unittest.mock import patch

import torch
from hydra import compose, initialize_config_dir
from transformers import AutoModelForCausalLM, DynamicCache

from driftmatrix.checking.cell import check_cell
from driftmatrix.checking.record import run_cell, to_record
from driftmatrix.checkpoint.locate import locate
from driftmatrix.cleared import Cleared
from driftmatrix.cli.main import main
from driftmatrix.cli.planning import config_values
from driftmatrix.errors import RouteError
from driftmatrix.paths import bundled
from driftmatrix.plan.build import build_plan
from driftmatrix.plan.keys import KEYS, read_value
from driftmatrix.plan.matrix import Matrix
from driftmatrix.plan.weights import checkpoint_of
from driftmatrix.prompts.sources import load_prompts
from driftmatrix.records import schemas
from driftmatrix.routes import make_route
from driftmatrix.routes.engine import host
from driftmatrix.routes.engine.process import EngineProcess
from driftmatrix.session import Session
from driftmatrix.sweep.service import Service
from driftmatrix.sweep.worker import Worker

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "driftmatrix"]
_KEYS = {name.replace(".", "_"): name for name in KEYS}
_scratch = tempfile.TemporaryDirectory()


@lru_cache(maxsize=8)
def session(model, adapter=None):
    return Session.of(locate(model, None, adapter), Path(tempfile.mkdtemp(dir=_scratch.name)), 256)


@cache
def _defaults():
    """Every key's value in the bundled config, as Hydra composes it."""
    with initialize_config_dir(str(bundled("conf")), version_base="1.3"):
        return config_values(lambda choices: compose("config", choices), ())


def make_cell(model, **keys):
    """The cell that planning makes of these keys, each spelt with `_` for `.`. A route drops those that it hides."""
    keys = {"model": model, "input": 40, "output": 16, "requests": 2, "probes": (), "width": None, **keys}
    files = {name: [keys.pop(name)] for name in ("file", "recorded") if name in keys}
    values = {f"engine.options.{name}": value for name, value in keys.pop("options", {}).items()}
    values = {
        name: read_value(name, value) for name, value in (values | {_KEYS[k]: v for k, v in keys.items()}).items()
    }

    def composed(groups):
        return {**_defaults(), **dict(groups)}

    (cell,) = build_plan(Matrix(set=values), {}, composed, lambda prompts: len(load_prompts(prompts)), files).cells
    return cell


def planned(cell):
    return {"id": "cell", "fingerprint": "", "cell": cell.values()}


def audit(model, route=None, **keys):
    """The record of one cell. `route(cell, session)` makes a live route in place of the cell's own."""
    cell = make_cell(model, **keys)
    kept = Session.of(checkpoint_of(cell)) if cell.reference.server else session(model, *filter(None, [cell.adapter]))
    kept = replace(kept, cleared=Cleared())
    if route is None:
        record = run_cell(planned(cell), kept)
    else:
        record = to_record(planned(cell), check_cell(route(cell, kept)), kept.tokenizer, 0.0)
    schemas.check("record", record)
    return record


def requests_of(model, **keys):
    return make_route(make_cell(model, **keys), session(model)).requests()


def serve(model, **keys):
    """Live's traces, in the order of the requests."""
    route = make_route(make_cell(model, **keys), session(model))
    requests = route.requests()
    traces = dict(route.serve(requests))
    return [(request, traces[request]) for request in requests]


@torch.no_grad()
def plain_pass(module, ids, **arguments):
    """Logits `[tokens, vocab]` and KV from transformers alone."""
    cache = DynamicCache()
    name = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
    logits = module(torch.tensor([list(ids)]), use_cache=True, **{name: cache}, **arguments).logits[0]
    return logits, [(layer.keys[0], layer.values[0]) for layer in cache.layers]


def load(model, dtype=torch.float32, **config):
    return AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **config).eval()


class _Inline:
    """Stands in for the worker process, whose start costs seconds because it imports torch."""

    def __init__(self):
        self._service = Service()

    def call(self, method, *arguments, timeout):
        return pickle.loads(pickle.dumps(getattr(self._service, method)(*arguments)))


@contextmanager
def inline_worker():
    """Meanwhile a run's worker is this process, so no time limit or kill reaches it."""
    worker, threads = _Inline(), torch.get_num_threads()
    with (
        patch.object(Worker, "shared", lambda _environment: worker),
        patch.object(Worker, "dismiss", EngineProcess.stop),
    ):
        yield
    torch.set_num_threads(threads)


class _Channel(deque):
    send_bytes, recv_bytes = deque.append, deque.popleft


class _InlineEngine:
    """Stands in for an engine's process. What it returns still goes through the same messages."""

    def __init__(self, _python, source, _timeout, arguments=None):
        self._host = host.Host(source)
        self.signature = self._host.describe()
        self.loaded = None if arguments is None else self._host.load(arguments)

    def call(self, doing, method, *arguments, timeout):
        try:
            host.send(channel := _Channel(), getattr(self._host, method)(*arguments))
        except ValueError as error:
            raise RouteError(f"The engine failed in {doing}: {error}") from None
        return host.receive(channel, torch.from_numpy)


@contextmanager
def inline_engines():
    """Meanwhile an engine runs in this process, which spares one that needs torch the seconds of its import."""
    started = {}

    def of(*given):
        return started.get(repr(given)) or started.setdefault(repr(given), _InlineEngine(*given))

    with patch.object(EngineProcess, "of", of):
        yield


def cli(*words, cwd=None):
    """The command's exit code and output."""
    out, err = io.StringIO(), io.StringIO()
    with inline_worker(), chdir(cwd or Path.cwd()), redirect_stdout(out), redirect_stderr(err):
        try:
            code = main(list(map(str, words)))
        except SystemExit as end:  # from argparse
            code = end.code
    return subprocess.CompletedProcess(words, code, out.getvalue(), err.getvalue())


def spawn(*words, cwd=None, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, encoding="utf-8", cwd=cwd, **options)


def live_rows(out):
    return [row for row in json.loads((Path(out) / "audit.json").read_text())["rows"] if row["probe"] == "live"]
