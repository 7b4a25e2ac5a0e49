"""What an engine is given, what it is asked, and what it can therefore be tested on."""

import shutil
import sys
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from driftmatrix.errors import InputError, RouteError, suggest
from driftmatrix.judge.tokens import first_end
from driftmatrix.paths import local
from driftmatrix.plan.cell import CELL_KEYS, digest
from driftmatrix.plan.names import Precision
from driftmatrix.plan.plugins import engine_source, plugins
from driftmatrix.plan.route_options import OPTION_PREFIX
from driftmatrix.prompts.sources import load_prompts
from driftmatrix.records.types import Provenance
from driftmatrix.routes.abilities import Observes, Prefills, Resumes
from driftmatrix.routes.answer import wrong
from driftmatrix.routes.answer_arrays import AnswerReader
from driftmatrix.routes.engine.process import EngineProcess
from driftmatrix.routes.route import Ability, Route
from driftmatrix.secret import unsealed
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Exchanges, Prefilled, Request, Trace
from driftmatrix.verdict import Basis

_SHAPING = ("width", "padding", "batch", "context", "block_size", "device")
"""Keys that are not tested unless the engine names them."""
_METHODS: dict[type, str] = {Prefills: "prefill", Resumes: "resume", Observes: "observe"}


class Hosted(Protocol):
    @property
    def loaded(self) -> dict[str, Any]:
        """What the host says of the engine, such as its `methods`."""

    def call(self, doing: str, method: str, *arguments: Any, timeout: float) -> Any: ...


@dataclass(frozen=True)
class EngineRoute(Route):
    def offers(self, ability: type[Ability]) -> Ability | None:
        """An engine has an ability only if its own class has the method for it."""
        if ability is Resumes and self.session.weights.shape.states:  # a state cannot be given without its last token
            return None
        if ability in (Prefills, Resumes) and any(one.pictures for one in load_prompts(self.cell.prompts)):
            return None
        return super().offers(ability) if ability in _METHODS and _METHODS[ability] in self._methods else None

    @property
    def not_applied(self) -> tuple[str, ...]:
        """An engine gets no more prompts a call than `concurrency`, and so can fill no larger batch."""
        cell = self.cell
        unreached = ["batch"] * (cell.batch > min(cell.concurrency, cell.requests))
        unnamed = [key for key in _SHAPING if key not in self._signature["named"]]
        unreached += ["workload"] * (cell.workload == "cancel")  # `generate` cannot be interrupted
        return tuple(dict.fromkeys([*super().not_applied, *unnamed, *unreached]))

    @property
    def prefill_batch(self) -> int:
        return self.cell.concurrency

    def check(self, here: bool) -> Hashable:
        if not here:
            return self.cell.engine
        try:
            return self.cell.engine.name, self.cell.engine.python, digest(self._arguments)
        except RouteError:
            return None  # it fails on import, which each cell will record with the traceback

    def start(self, provenance: Provenance) -> None:
        _ = self.session.weights.shards  # fetches the weights into the folder that the engine is given
        if "generate" not in self._methods:
            raise RouteError(f"engine={self.cell.engine.name} has no method generate(prompts, steps). Add one.")
        provenance["devices"]["engine"] = f"Python {self._process().loaded['python']}"

    def why_no_pictures(self) -> str | None:
        return None

    def notes(self) -> list[Statement]:
        is_withheld = bool(self.cell.adapter) and "adapter" not in self._signature["named"]
        return [*super().notes(), *[state("note.adapter_not_given")] * is_withheld]

    def own_precision(self, provenance: Provenance) -> tuple[Precision, Basis] | None:
        return (self.cell.precision, "given") if "precision" in self._signature["named"] else None

    def serve(self, requests: Sequence[Request]) -> Exchanges:
        for group in self._groups(requests):
            yield from self._traces(group, "generate")

    def prefill(self, requests: Sequence[Request]) -> Iterator[Prefilled]:
        for group in self._groups(requests):
            for request, answer in zip(group, self._call("prefill", group), strict=True):
                with _reading("prefill", request):
                    prefilled = self._reader.prefilled(answer, len(request.ids))
                yield prefilled

    def resume(self, requests: Sequence[Request], caches: Iterable[Prefilled]) -> Exchanges:
        """The engine gets each cache without its last position, and runs that token itself for the first logits."""
        caches = iter(caches)
        for group in self._groups(requests):
            given = [
                [[side[:, :-1].float() for side in layer] for layer in next(caches).kv if len(layer[0])] for _ in group
            ]
            yield from self._traces(group, "resume", given)

    def observed(self, request: Request) -> Trace:
        ((_, trace),) = self._traces([request], "observe")
        return trace

    def _groups(self, requests: Sequence[Request]) -> Iterator[Sequence[Request]]:
        size = self.cell.concurrency
        return (requests[start : start + size] for start in range(0, len(requests), size))

    def _traces(self, group: Sequence[Request], method: str, *more: Any) -> Exchanges:
        steps, started = max(request.output for request in group), time.perf_counter()
        images = list(map(self._images, group))
        if any(images) and "images" not in self._methods:
            raise RouteError("The prompt has a picture, and the engine's generate has no argument `images`. Add it.")
        answers = self._call(method, group, *more, steps, *[images] * (method != "resume"))
        seconds = time.perf_counter() - started
        for request, answer in zip(group, answers, strict=True):
            with _reading(method, request):
                trace = replace(self._reader.trace(answer, len(request.ids), steps), seconds=seconds)
            end = first_end(trace.tokens or (), request.stop)
            yield request, trace.head(request.output if end is None else min(end + 1, request.output))

    def _images(self, request: Request) -> Any:
        return [np.asarray(picture.rgb()) for picture in request.pictures]

    def _call(self, method: str, group: Sequence[Request], *more: Any) -> list[Any]:
        prompts = [list(request.ids) for request in group]
        answers = self._process().call(method, "call", method, prompts, *more, timeout=self.cell.engine.timeout)
        if not isinstance(answers, list) or len(answers) != len(group):
            outline = [type(one).__name__ for one in answers] if isinstance(answers, list) else type(answers).__name__
            raise wrong(f"What {method} returns", f"a list of {len(group)}, with a dict for each prompt", outline)
        return answers

    def _process(self) -> Hosted:
        return EngineProcess.of(*self._command, self.cell.engine.timeout, self._arguments)

    @cached_property
    def _methods(self) -> list[str]:
        return list(self._process().loaded["methods"])

    @cached_property
    def _reader(self) -> AnswerReader:
        return AnswerReader.of(self.cell, self.session)

    @cached_property
    def _command(self) -> tuple[str, str]:
        """The interpreter, and the engine's source as that finds it."""
        name, python = str(self.cell.engine.name), self.cell.engine.python
        where, _, attribute = engine_source(name).rpartition(":")
        if not where or not attribute.isidentifier():
            known = f", or name an installed route: {', '.join(plugins('routes'))}" if plugins("routes") else ""
            raise InputError(f"engine={name}: give the class too, as FILE.py:NAME or package.module:NAME{known}.")
        if where.endswith(".py"):
            if not local(where).is_file():
                raise InputError(f"engine={name}: there is no file {where}. Check the path.")
            where = str(local(where).absolute())
        found = shutil.which(str(local(python)) if "~" in python else python) if python else sys.executable
        if not found:
            raise InputError(f"engine.python={python}: no such program. Give the path of a Python interpreter.")
        return found, f"{where}:{attribute}"

    @cached_property
    def _signature(self) -> dict[str, Any]:
        timeout = self.cell.engine.timeout

        def described() -> dict[str, Any] | RouteError:
            try:
                return EngineProcess.of(*self._command, timeout).signature
            except RouteError as error:
                return error

        signature = self.session.once(self._command, described)
        if isinstance(signature, RouteError):
            raise signature
        if "missing" in signature:
            raise InputError(f"engine={self.cell.engine.name}: {signature['missing']}. Check the name.")
        return signature

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        cell, named = self.cell, self._signature["named"]
        arguments = {
            key: cell.value(key) for key in named if key in CELL_KEYS and cell.applies(key) and key != "engine"
        }
        if "precision" in arguments:
            arguments["precision"] = cell.precision  # which is never `auto`
        if "model" in arguments:
            arguments["model"] = str(self.session.weights.checkpoint.path)
        if "adapter" in arguments and (adapter := self.session.weights.adapter):
            arguments["adapter"] = str(adapter.weights.parent.resolve())
        if "context" in arguments and not cell.context:
            arguments["context"] = -(-(self.longest_prompt()[0] + cell.output) // cell.block_size) * cell.block_size
        for option, value in unsealed(cell.engine.options):
            if option in arguments:
                raise InputError(
                    f"{OPTION_PREFIX}{option}: the engine gets {option} from the cell. Give it as {option}=."
                )
            if option not in named and not self._signature["takes_any"]:
                own = [name for name in named if name not in CELL_KEYS]
                mend = suggest(option, own) if own else "It takes no options."
                raise InputError(f"{OPTION_PREFIX}{option}: the engine's __init__ has no such argument. {mend}")
            arguments[option] = str(local(value)) if isinstance(value, str) and value.startswith("~/") else value
        if lacking := [name for name in self._signature["required"] if name not in arguments]:
            raise InputError(f"engine={cell.engine.name} needs {lacking[0]}. Add {OPTION_PREFIX}{lacking[0]}=VALUE.")
        declared = {"temperature": cell.temperature, "top_k": cell.top_k, "top_p": cell.top_p < 1}
        if ignored := [key for key, given in declared.items() if given and key not in arguments]:
            raise InputError(
                f"{ignored[0]}: the engine's __init__ does not name it, so it would not sample so. Add it there."
            )
        return arguments


@contextmanager
def _reading(method: str, request: Request) -> Iterator[None]:
    try:
        yield
    except RouteError as error:
        raise RouteError(f"The engine's answer to {method} is wrong for {request.name}: {error}") from None
