"""The one function that turns findings into a verdict."""

from itertools import permutations

from driftmatrix.checking.findings import Finding, decide, failure, note
from driftmatrix.explain.diagnosis import Diagnosis
from driftmatrix.statement import state


def found(verdict, kind, **more):
    return Finding(verdict, state(kind), (state(kind),), **more)


def test_a_drift_stands_in_any_order_whatever_passes_fails_or_claims_to_settle_it():
    drift, settling = found("drift", "beyond"), found("noise", "within.modules", settles=("beyond",))
    for findings in permutations([drift, settling, failure(MemoryError()), found("exact", "exact")]):
        assert decide(findings).verdict == "drift"


def test_only_later_evidence_on_the_same_question_settles_a_doubt():
    settling = found("noise", "within.modules", settles=("few_positions",))
    assert decide([found("inconclusive", "few_positions"), settling]).verdict == "noise"
    assert decide([settling, found("inconclusive", "few_positions")]).verdict == "inconclusive"
    assert decide([found("inconclusive", "withheld"), settling]).verdict == "inconclusive"


def test_a_rerun_that_drifts_is_described_without_what_was_said_of_the_run_that_passed():
    first = Finding("noise", state("within"), (state("differs"),), (state("note.rounding"),), measures=True)
    decision = decide([first, note(state("note.offset")), found("drift", "beyond", measures=True)])
    assert [one.kind for one in (*decision.said, *decision.notes)] == ["beyond", "note.offset"]


def test_a_fault_of_the_decoder_alone_sets_the_stage():
    cause = Diagnosis("positions", state("fitted", decoder_only=True))
    searched = found("drift", "beneath", stage="decode", cause=cause, explains=True)
    assert decide([found("drift", "beyond", stage="head", measures=True), searched]).stage == "decode"
