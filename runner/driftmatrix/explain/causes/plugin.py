"""The causes that other packages registered. Each only proposes, and is confirmed as every cause is."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import EntryPoint

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.explain.view import plain_data, view_of
from driftmatrix.models.change import Change
from driftmatrix.plan.plugins import plugins
from driftmatrix.routes.answer import wrong
from driftmatrix.routes.answer_arrays import AnswerReader
from driftmatrix.statement import Statement


def plugin_hypotheses() -> list[Callable[[Clues], Iterator[Hypothesis]]]:
    return [partial(_proposed, name, point) for name, point in plugins("causes").items()]


def _proposed(name: str, point: EntryPoint, clues: Clues) -> Iterator[Hypothesis]:
    """The plug-in returns None, or live's `kv`, `logits` or `top_logprobs` with the fault undone."""
    case, span = clues.case, clues.span
    given = point.load()(view_of(case))
    if given is None:
        return
    if not isinstance(given, dict) or not isinstance(given.get("detail"), str):
        raise wrong("What a cause returns", "None, or a dict with a detail", given)
    reader = AnswerReader(case.reference.shape, case.yardstick.numerics, case.yardstick.vocab)
    undone = reader.trace({**given, "output_ids": case.live.tokens}, len(case.request.ids))
    found = Statement("text", {**plain_data(given.get("parameters")), "text": given["detail"]})
    if not span:
        yield Hypothesis(name, found, Change(undone_output=undone))
    elif kv := undone.decoded_kv if span.start else undone.kv:
        yield Hypothesis(name, found, Change(undone_cache=lambda layer, side: kv[layer][side]))
