"""From facts to a stage and a finding. Pure functions."""

from dataclasses import dataclass, replace

from driftmatrix.explain.facts import Control, Facts
from driftmatrix.statement import Statement, state
from driftmatrix.verdict import Stage, Verdict

_SHAPE_PROBES = {"matched_prefill", "padded_prefill"}


@dataclass(frozen=True)
class Explanation:
    stage: Stage | None
    others: list[Stage]
    said: list[Statement]
    settled: bool
    """No further probe would change the stage."""


def differs(facts: Facts) -> bool:
    return facts.first_difference is not None or facts.verdict == "drift"


def explain(facts: Facts) -> Explanation:
    if not differs(facts):
        repeats = state("repeats_differ") if facts.unsteady and facts.verdict == "noise" else None
        return Explanation(None, [], list(filter(None, [facts.reason, repeats])), True)
    drift, index = facts.verdict == "drift", facts.first_difference
    stages = _faulty(facts) if drift else _changing(facts)
    stage = stages[0] if stages else "unexplained"
    said = [None if index is None else state("differs", index=index, before_eos=facts.before_eos)]
    said += [facts.reason, _narrowed(facts, stage)] if drift else _of_rounding(facts, stage)
    if stage == "unexplained" and drift and facts.grows_gradually and not facts.cache_drifts:
        said.append(state("grows_gradually"))
    elif stage == "unexplained" and (facts.probed or not drift):
        said.append(_ruled_out(facts))
    if facts.solo and facts.solo.changed_bits and (not facts.solo.drifts if drift else facts.solo.gives == "reference"):
        said.append(state("gone_alone"))
    return Explanation(stage, stages[1:], list(filter(None, said)), _settled(facts, stage))


def explain_rerun(probe: str, first: Verdict, facts: Facts) -> Explanation:
    """Explains a request whose first run had the verdict `first`, and whose rerun by `probe` drifted as `facts` say."""
    alone = explain(replace(facts, erratic=probe in ("repeat", "kv_repeat")))
    return replace(alone, said=[state("rerun_drifts", first=first, probe=probe), *alone.said])


def _faulty(facts: Facts) -> list[Stage]:
    """The stages that are beyond the floor. A bad cache spoils all that follows, so later ones need a control."""
    if facts.prompt_changed:
        return ["input"]
    stages: list[Stage] = ["nondeterminism"] if facts.erratic else []
    if facts.cache_drifts:
        if facts.unshaped and not facts.unshaped.drifts:
            stages.append("prefill_shape")
        else:
            stages.append("producer" if facts.unshaped or not facts.reshaped else "unexplained")
    if facts.handover_fails:
        stages.append("handover")
    spoilt = facts.cache_drifts or facts.handover_fails
    if facts.not_greedy:
        stages.append("decode")
    elif facts.decoded_drifts and not spoilt:
        stages += [] if facts.grows_gradually else ["decode"]
    elif not spoilt and facts.decoded_hidden and not facts.first_step_drifts:
        # The prefill's cache and logits are right, so the fault comes later; without those logits nothing is known.
        stages += [] if facts.first_step_drifts is None or facts.grows_gradually else ["decode"]
    elif not spoilt and not facts.hidden:
        # K and V are right, but the prefill's logits may have been read from a pad's column.
        shaped = facts.travels and facts.travels.drifts and facts.unshaped and not facts.unshaped.drifts
        stages.append("prefill_shape" if shaped else "head")
    elif facts.stays and facts.stays.drifts and not facts.handover_fails:
        stages.append("head" if facts.stays_in_head else "decode")
    return stages


def _explains(control: Control | None) -> bool:
    return control is not None and control.changed_bits and (control.live_cache or control.gives == "live")


def _changing(facts: Facts) -> list[Stage]:
    """The stages that change bits, earliest first. Unsteady runs come before all: no control can be trusted then."""
    stages: list[Stage] = ["nondeterminism"] if facts.unsteady else []
    if facts.hidden:
        return stages
    if facts.cache_differs:
        shapes = [facts.own_shape, facts.padded]
        only_shape = any(shape and shape.live_cache for shape in shapes) or (
            facts.unshaped is not None and not facts.unshaped.changed_bits
        )
        if only_shape or any(map(_explains, shapes)):
            stages.append("prefill_shape")
        elif facts.reshaped and not facts.probed >= _SHAPE_PROBES:
            return stages
        if not only_shape:
            stages.append("producer")
    if facts.handover_rounds:
        stages.append("handover")
    if not facts.cache_differs:
        stages.append("decode" if facts.decoded_differs or facts.decoded_hidden else "head")
    elif facts.stays and facts.stays.changed_bits:
        stages.append("head" if facts.stays_in_head else "decode")
    return stages


def _settled(facts: Facts, stage: Stage) -> bool:
    if stage in ("input", "nondeterminism"):
        return True
    if stage == "unexplained" or "kv_repeat" not in facts.probed:
        return False
    if facts.verdict == "drift":
        return stage in ("prefill_shape", "producer") or facts.not_greedy or "solo" in facts.probed
    if stage == "prefill_shape":
        whole = any(shape and shape.live_logits for shape in (facts.own_shape, facts.padded))
        return whole or "kv_replay" in facts.probed
    return "forced_prefix" in facts.probed


def _narrowed(facts: Facts, stage: Stage) -> Statement | None:
    """What shows that a fault is in this stage and in no earlier one."""
    return {
        "prefill_shape": state("fault.prefill_shape", shape=facts.reference_shape),
        "handover": state("fault.handover"),
        "decode": None if facts.hidden else state("fault.decode"),
        "head": state("fault.head"),
        "nondeterminism": state("fault.nondeterminism"),
    }.get(stage)


def _of_rounding(facts: Facts, stage: Stage) -> list[Statement | None]:
    if facts.verdict != "noise":
        return [facts.reason]
    # The floor has shown that it is rounding. The margin only says how close the call was.
    dtype = "FP32" if facts.precision == "head_fp32" else facts.precision.upper()
    oracle = "FP64" if facts.precision == "fp32" else "FP32"
    picks = state("oracle_picks", oracle=oracle, prefers=facts.oracle_prefers) if facts.oracle_prefers else None
    rounding = [state("rounding", steps=facts.margin_steps, dtype=dtype), picks]
    if stage == "nondeterminism":
        return [state("second_run_off")] if facts.erratic else [*rounding, state("unsteady")]
    if stage != "prefill_shape":
        return [*rounding, _carrier(facts)]
    for shape in (facts.own_shape, facts.padded):
        if shape and shape.label and shape.changed_bits and shape.gives == "live":
            pieces = shape is facts.own_shape and bool(shape.label.values["width"])
            return [state("by_shape", own=shape.label, plural=pieces, reference=facts.reference_shape)]
    return [*rounding, _carrier(facts), state("from_shape")]


def _carrier(facts: Facts) -> Statement | None:
    if facts.hidden or (facts.cache_differs and facts.travels is None):
        return None
    if not facts.cache_differs:
        return state("same_cache")
    travels, stays = (bool(c and c.changed_bits and c.gives == "live") for c in (facts.travels, facts.stays))
    return state("carrier", travels=travels, stays=stays, not_padding=_rules_out(facts.padded))


def _rules_out(control: Control | None) -> bool:
    return control is not None and control.changed_bits and not _explains(control)


def _ruled_out(facts: Facts) -> Statement:
    tried = {
        "pieces": _rules_out(facts.own_shape),
        "padding": _rules_out(facts.padded),
        "neighbours": facts.solo and facts.solo.changed_bits and facts.solo.gives == "live",
        "nondeterminism": facts.steady and not facts.unsteady,
    }
    ruled, probed = [name for name, out in tried.items() if out], facts.probed >= _SHAPE_PROBES
    return state("unsettled", hidden=facts.hidden, route=facts.route, probed=probed, ruled_out=ruled)
