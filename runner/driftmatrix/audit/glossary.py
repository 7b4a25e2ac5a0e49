"""The few words that every format explains beside its table."""

TERMS = {
    "live": "what is being tested",
    "reference": "unmodified transformers, in live's precision",
    "oracle": "the same weights in FP32 or FP64, which stand for the truth",
    "floor": "what rounding alone gives: the reference's own error against the oracle",
}
FIRST_DIFFERENCE = "the first output token that is not the reference's, in any request. Tokens count from 0"
STAGE = "where the difference arises. The producer is the prefill, which fills the KV cache"
RATIO = "live's largest error, in times what rounding alone gives. Up to about 3 is usual"
