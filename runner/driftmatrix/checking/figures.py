"""The measurements of one request, as fields of its record."""

import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from driftmatrix.checking.runs import Runs
from driftmatrix.explain.case import Case
from driftmatrix.judge.divergence import finite
from driftmatrix.judge.judgement import Judgement, Yardstick
from driftmatrix.judge.logits import counted_columns, mean_kl, relative_rms
from driftmatrix.judge.ratio import Ratio
from driftmatrix.judge.slots import Slots
from driftmatrix.judge.states import StateError
from driftmatrix.judge.tokens import first_end
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.records.types import Errors, KvMap, Output, RatioRecord, StateRecord
from driftmatrix.trace import KNOWN_BY, Request, Trace
from driftmatrix.wording import words

_MAP_COLUMNS = 32


def no_figures(request: Request, tokenizer: Tokenizer) -> dict[str, Any]:
    """The record's fields for a request of which nothing was measured."""
    nothing, errors = _output(request, Trace(()), tokenizer, [], []), _errors(None, None, None, 0, floor=False)
    return {
        **dict.fromkeys(("oracle_first_token", "divergence", "kv_map", "readback", "served", "kv_file", "rounding")),
        "modules": None,
        **{name: [] for name in ("ratios", "step_error", "step_floor", "first_logprobs", "trace_files", "operators")},
        "states": [],
        **{"live": nothing, "reference": nothing, "errors": errors, "floor": errors, "timings_comparable": False},
        "repeats": {"count": 0, "bit_equal": False, "tokens_equal": False},
    }


def figures(case: Case, runs: Runs, tokens_equal: bool) -> dict[str, Any]:
    measured = measured_figures(case.request, case.live, case.expected, case.judgement, runs, case.reference.tokenizer)
    is_comparable = tokens_equal and case.route.reruns and bool(case.expected.seconds)
    return measured | {"divergence": case.divergence, "timings_comparable": is_comparable}


def measured_figures(
    request: Request, live: Trace, expected: Trace, judgement: Judgement, runs: Runs, tokenizer: Tokenizer
) -> dict[str, Any]:
    """Those that any reference gives."""
    steps, slots, yardstick = judgement.steps, judgement.slots, judgement.yardstick
    oracle, prompt = yardstick.oracle.logits if yardstick else None, len(request.ids)
    outputs = {trace.text if trace.tokens is None else trace.tokens for trace in runs.distinct}
    own_prefill = [expected.produced.seconds] if expected.produced and expected.produced.seconds else []
    return {
        "live": _output(request, live, tokenizer, runs.prefill_seconds, runs.seconds),
        "reference": _output(request, expected, tokenizer, own_prefill, [expected.seconds] * bool(expected.seconds)),
        "oracle_first_token": None if oracle is None else int(oracle[0].argmax()),
        "ratios": [_ratio(ratio) for ratio in judgement.ratios],
        "errors": _errors(live.logits, yardstick, slots, prompt, floor=False),
        "floor": _errors(yardstick.floor.logits if yardstick else None, yardstick, slots, prompt, floor=True),
        "step_error": _along(steps.index, steps.error, len(live.tokens or ())) if steps else [],
        "step_floor": _along(steps.index, steps.floor, len(live.tokens or ())) if steps else [],
        "kv_map": _kv_map(slots) if slots else None,
        "states": [_state(one) for one in judgement.states],
        "repeats": {"count": len(runs.seconds), "bit_equal": runs.bit_equal, "tokens_equal": len(outputs) == 1},
        "readback": live.readback,
        "served": {**live.served, "retries": runs.retries} if live.served else None,
        "rounding": yardstick.rounding if yardstick else None,
        "first_logprobs": _first_logprobs(live),
    }


def _ratio(ratio: Ratio) -> RatioRecord:
    sizes = finite(ratio.ratio), finite(ratio.low), finite(ratio.high)
    return {
        "name": ratio.name,
        "ratio": sizes[0],
        "low": sizes[1],
        "high": sizes[2],
        "bound": ratio.bound,
        "where": words(ratio.where),
    }


def _state(one: StateError) -> StateRecord:
    return {"name": one.name, "final": one.final, "ratio": finite(one.ratio, 3)}


def _first_logprobs(trace: Trace) -> list[dict[str, float]]:
    """The logprobs of a server's first few tokens, by which a resumed run sees that the server has not changed."""
    steps = (sorted(listed.items(), key=lambda pair: -pair[1])[:5] for listed in (trace.top or ())[:KNOWN_BY])
    return [{str(token): logprob for token, logprob in best if math.isfinite(logprob)} for best in steps]


def _output(
    request: Request, trace: Trace, tokenizer: Tokenizer, prefill: Sequence[float], total: Sequence[float]
) -> Output:
    tokens = trace.tokens or ()
    return {
        "ids": list(tokens),
        "pieces": [tokenizer.decode([token]) for token in tokens],
        "text": (trace.text or "") if trace.tokens is None else tokenizer.decode(tokens),
        "eos_at": first_end(tokens, tokenizer.eos_ids),
        "asked": request.output,
        "returned": trace.returned or len(tokens),
        "prefill_seconds": [round(seconds, 4) for seconds in prefill],
        "total_seconds": [round(seconds, 4) for seconds in total],
    }


def _errors(
    logits: Tensor | None, yardstick: Yardstick | None, slots: Slots | None, prompt: int, floor: bool
) -> Errors:
    errors: Errors = {"key": None, "value": None, "last_logits": None, "kl": None}
    if slots:
        by_slot = slots.floor if floor else slots.error
        errors["key"], errors["value"] = (finite(slots.relative(by_slot, side, prompt)) for side in (0, 1))
    if logits is not None and yardstick and (oracle := yardstick.oracle.logits) is not None:
        if not (counted := counted_columns(oracle, yardstick.vocab).all(0)).all():
            logits, oracle = logits[:, counted], oracle[:, counted]
        errors["last_logits"], errors["kl"] = (
            finite(relative_rms(logits[0], oracle[0])),
            finite(mean_kl(logits, oracle)),
        )
    return errors


def _along(index: list[int], values: Tensor, steps: int) -> list[float | None]:
    known = dict(zip(index, values.tolist(), strict=True))
    return [finite(known[step], 3) if step in known else None for step in range(steps)]


def _kv_map(slots: Slots) -> KvMap:
    def grid(values: Tensor) -> list[list[float | None]]:
        return [[finite(value, 3) for value in row] for row in values.tolist()]

    worst, heads = slots.peaks.amax(dim=(1, 2)), slots.by_head()
    size = -(-worst.shape[1] // _MAP_COLUMNS)
    columns = F.pad(worst, (0, -worst.shape[1] % size)).unflatten(1, (-1, size)).amax(-1)
    return {
        "positions": worst.shape[1],
        "bin": size,
        "sides": list(slots.sides),
        "by_position": grid(columns),
        "key_by_head": grid(heads[:, 0]),
        "value_by_head": grid(heads[:, 1]),
    }
