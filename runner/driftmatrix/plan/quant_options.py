"""The keys that say what is quantized."""

from dataclasses import dataclass

from driftmatrix.plan.declare import key
from driftmatrix.plan.kinds import TEXT, choice, optional, pattern

ACTIVATION_FORMATS = ("int8", "fp8_e4m3", "fp8_e5m2")
KV_FORMATS = ("int8", "q8_0", "fp8_e4m3", "fp8_e5m2", "q4_0")

_SPELLINGS = {"fp8": "fp8_e4m3", "e4m3": "fp8_e4m3", "fp8_e4m3fn": "fp8_e4m3", "e5m2": "fp8_e5m2"}
_WEIGHTS = pattern(
    r"(fp8|int[2-8])(:g[1-9]\d{0,4})?", "use fp8 or int2 to int8, with any group size after it, as in int4:g32.", True
)


@dataclass(frozen=True)
class QuantOptions:
    source: str | None = key(
        optional(TEXT),
        None,
        "the unquantized model that `model` was made from. It checks the conversion, and reports what quantizing costs",
    )
    weights: str | None = key(
        optional(_WEIGHTS),
        None,
        "live [quantizes](quantization.md) `model` itself: `int8`, `fp8`, `int4:g32`",
    )
    kv: str | None = key(
        optional(choice(KV_FORMATS, _SPELLINGS), "auto"),
        "auto",
        "live's KV cache is `fp8_e4m3`, `fp8_e5m2`, `int8`, `q8_0` or `q4_0`; `null` is not quantized",
        means="what the checkpoint states",
    )
    activations: str | None = key(
        optional(choice(ACTIVATION_FORMATS, _SPELLINGS), "auto"),
        "auto",
        "the inputs of live's linear layers are `fp8_e4m3`, `fp8_e5m2` or `int8`; `null` is not quantized",
        means="what the checkpoint states",
    )
