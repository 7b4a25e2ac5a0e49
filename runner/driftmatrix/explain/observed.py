"""The facts that live's own trace gives, before any probe has run."""

from dataclasses import replace

import torch

from driftmatrix.explain.case import Case, shape_of
from driftmatrix.explain.facts import Facts
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.choices import OFF
from driftmatrix.judge.judgement import has_heads
from driftmatrix.judge.logits import Steps, first_not_greedy
from driftmatrix.judge.onset import onset_in_decoding
from driftmatrix.judge.slots import slot_errors
from driftmatrix.judge.tokens import first_end
from driftmatrix.kv.cache import Layer, same_kv
from driftmatrix.routes.abilities import Varies


def observe(case: Case) -> Facts:
    judgement = case.judgement
    cell, live, expected, tokens = case.cell, case.live, case.expected, len(case.request.ids)
    facts = Facts(
        judgement.verdict,
        judgement.reason,
        case.route.label,
        cell.precision,
        None if case.request.sampler else case.difference,  # a sampled output is not meant to be the reference's
        hidden=live.produced is None,
        not_greedy=_chooses_wrongly(case),
        reference_shape=shape_of(cell.reference_width, tokens),
    )
    if divergence := case.divergence:
        margins = [m for m in (divergence["live_margin_steps"], divergence["reference_margin_steps"]) if m is not None]
        ends = any(
            first_end(one.tokens or (), case.reference.tokenizer.eos_ids) is not None for one in (live, expected)
        )
        facts = replace(
            facts,
            before_eos=divergence["before_eos"] if ends else None,
            margin_steps=min(margins, default=None),
            oracle_prefers=divergence["oracle_prefers"],
        )
    yardstick, slots = judgement.yardstick, judgement.slots
    if not (live.kv and expected.kv and yardstick and yardstick.oracle.kv and yardstick.floor.kv):
        return facts
    sent = live.produced.kv if live.produced else live.kv
    intact = not live.readback or live.readback["exact"] == live.readback["total"]
    spans = [slots.span(0, tokens), slots.span(tokens, None)][: 1 + has_heads(live.decoded_kv)] if slots else []
    if spans and not intact:
        spans[0] = slot_errors(sent, yardstick.oracle.kv, yardstick.floor.kv, yardstick.numerics.compute)
    in_kv, in_states = yardstick.judge.drifting(spans), {one.final for one in judgement.states if one.off}
    cache_drifts, decoded_drifts = any(in_kv[:1]) or False in in_states, any(in_kv[1:]) or True in in_states
    if not live.produced:  # it shows only a part of its cache, and a part that is right says nothing of the rest
        return replace(facts, hidden=not cache_drifts, cache_drifts=cache_drifts)
    ours, theirs = (trace.head(case.short.output).decoded_kv for trace in (live, expected))
    padded = cell.padding != "none" and case.applies("padding") and cell.width and tokens % cell.width
    reshaped = shape_of(cell.width, tokens) != facts.reference_shape or bool(padded) or cell.batch > 1
    return replace(
        facts,
        reshaped=reshaped and bool(case.route.offers(Varies)),
        cache_differs=not same_kv(sent, expected.kv),
        cache_drifts=cache_drifts,
        handover_rounds=intact and sent is not live.kv and not all(map(_same_values, sent, live.kv)),
        handover_fails=not intact,
        decoded_differs=bool(ours and theirs and not same_kv(ours, theirs)),
        decoded_drifts=decoded_drifts,
        grows_gradually=True not in in_states and onset_in_decoding(judgement, tokens) is None,
        decoded_hidden=not live.decoded_kv and len(live.tokens or ()) > 1,
        first_step_drifts=_first_step_drifts(judgement.steps),
    )


def _chooses_wrongly(case: Case) -> bool:
    """Whether live's own scores show that its choice of tokens is at fault, and not its model."""
    live, judgement = case.live, case.judgement
    if case.request.sampler:
        return judgement.reason.kind in OFF and judgement.model_is_right
    return first_not_greedy(live) is not None


def _first_step_drifts(steps: Steps | None) -> bool | None:
    if steps is None or steps.index[0] != 0:
        return None
    return bool(steps.peaks[0] > BOUNDS["logits"])


def _same_values(sent: Layer, held: Layer) -> bool:
    return all(torch.equal(a.double(), b.double()) for a, b in zip(sent, held, strict=True))
