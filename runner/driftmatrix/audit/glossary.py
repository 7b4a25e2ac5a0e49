"""The few words that an audit explains."""

from driftmatrix.verdict import Stage

TERMS = {
    "live": "what is being tested",
    "reference": "unmodified transformers, in live's precision",
    "oracle": "the same weights in FP32 or FP64, which stand for the truth",
    "floor": "what rounding alone gives: the reference's own error against the oracle",
    "first difference": "the first output token that is not the reference's, in any request. Tokens count from 0",
    "error": "the figure that the verdict rests on, in times what rounding alone gives. Up to about 3 is usual",
}
_STAGES: dict[Stage, str] = {
    "conversion": "in the conversion of the checkpoint",
    "input": "in how the prompt is tokenized or rendered",
    "image_input": "in how the picture is prepared",
    "vision_tower": "in the vision tower",
    "image_placement": "in how the picture is placed among the tokens",
    "prefill_shape": "in how the prefill is cut, padded or batched",
    "producer": "in the prefill",
    "handover": "in the copy of the KV cache to the decoder",
    "decode": "in the decode steps",
    "head": "in the last layer, the output head or the sampler",
    "parser": "in the parser of tool calls",
    "nondeterminism": "in a difference from run to run",
}


def stage_in_words(stage: Stage | None) -> str | None:
    """Where a stage is, with the name that the table has for it. None for one that is not known."""
    return f"{_STAGES[stage]} (stage {stage})" if stage in _STAGES else None
