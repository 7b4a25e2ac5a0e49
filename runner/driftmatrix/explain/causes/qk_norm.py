"""The per-head norm of Q and K left out, as when a Qwen3 runs in a Qwen2 graph."""

from collections.abc import Iterator

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.change import Change
from driftmatrix.models.edits import with_output
from driftmatrix.models.traits import paths_named
from driftmatrix.statement import state


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    span, skipped = clues.span, with_output(lambda _model, _path, given, _own: given)
    if paths_named(clues.model, "k_norm") and (not span or span.off[0][0] in span.shape.attending[:2]):
        for names in (("q_norm", "k_norm"), ("k_norm",), ("q_norm",)):
            yield Hypothesis(
                "qk_norm", state("qk_norm", skipped=names), Change(skipped, paths_named(clues.model, *names))
            )
