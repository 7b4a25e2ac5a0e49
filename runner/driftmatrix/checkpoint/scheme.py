"""How a checkpoint says that it is quantized. A scheme that cannot be read is refused here, by name."""

from dataclasses import dataclass
from typing import Any, Literal

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.errors import InputError

Format = Literal["gguf", "fp8", "compressed-tensors", "gptq", "awq", "mxfp4"]

# By ggml type: floats, Q8_0, Q6_K, the three of 5 bits, and those of 4. All others have 3 bits or fewer.
_GGML_BITS = {
    0: 32,
    1: 16,
    30: 16,
    8: 8,
    14: 6,
    **dict.fromkeys((6, 7, 13), 5),
    **dict.fromkeys((2, 3, 12, 20, 23, 39), 4),
}
_AUTO_ROUND = {
    "auto_round:auto_gptq": ("gptq", "gptq"),
    "auto_round:gptqmodel": ("gptq", "gptq_v2"),
    "auto_round": ("gptq", "gptq_v2"),
    "auto_round:auto_awq": ("awq", "gemm"),
}
"""By `packing_format`, the method and the packing that AutoRound's tensors have."""
_AT_RUN_TIME = ("rotation", "rotation_config", "spinquant_config", "hadamard_config", "adapter", "activation")
"""With these, GPTQModel and AutoRound compute more than a product with the dequantized weights."""


@dataclass(frozen=True)
class Scheme:
    format: Format
    bits: int
    """The bits of the checkpoint's coarsest weights."""
    settings: dict[str, Any]
    activations: str | None = None
    kv: str | None = None
    """This and `activations` are values of the `quant` keys."""

    def stated(self, *keys: str) -> list[Any]:
        """Every value that these settings have, for the whole checkpoint or for some of its modules."""
        return [one[key] for one in _levels(self.settings) for key in keys if one.get(key) is not None]


def scheme_of(checkpoint: Checkpoint) -> Scheme | None:
    if checkpoint.dequantized or not checkpoint.runs_with:
        return None
    if checkpoint.gguf:
        return Scheme("gguf", min(_GGML_BITS.get(one.kind, 2) for one in checkpoint.gguf.tensors.values()), {})
    config = checkpoint.config
    holders = (config, config["text_config"] if isinstance(config.get("text_config"), dict) else {})
    names = ("quantization_config", "compression_config", "quantization")
    settings = next((holder[name] for holder in holders for name in names if holder.get(name)), None)
    if settings is None:
        return None
    try:
        return _scheme(settings, config.get("model_type"))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        what = error if isinstance(error, ValueError) else f"with settings that are not understood ({error!r})"
        raise InputError(
            f"model={checkpoint.name}: its weights are quantized {what}, which cannot be read. Those that can are "
            "GGUF, FP8, compressed-tensors, GPTQ, AWQ and MXFP4. Or give a dequantized copy as model."
        ) from None


def _scheme(settings: dict[str, Any], model_type: object) -> Scheme:
    method = str(settings.get("quant_method") or ("MLX" if "group_size" in settings else "an unnamed method"))
    packing = str(settings.get("checkpoint_format") or settings.get("version") or settings.get("format") or "").lower()
    if method == "auto-round":
        if (stated := settings.get("packing_format")) not in _AUTO_ROUND:
            raise ValueError(f"by auto-round and packed as {stated}")
        method, packing = _AUTO_ROUND[stated]
    if extra := next((name for one in _levels(settings) for name in _AT_RUN_TIME if one.get(name)), None):
        raise ValueError(f"by {method} with the setting {extra}")
    if method in ("fp8", "fbgemm_fp8"):
        return _fp8(settings)
    if method == "mxfp4":
        if model_type != "gpt_oss":  # the way that its experts are turned is gpt-oss's own
            raise ValueError(f"by mxfp4 in a model of type {model_type}, and not gpt_oss")
        return Scheme("mxfp4", 4, settings)
    if method == "compressed-tensors":
        return _compressed(settings)
    if method not in ("gptq", "awq"):
        raise ValueError(f"by {method}")
    return _integers(settings, "gptq" if method == "gptq" else "awq", packing)


def _levels(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The checkpoint's settings, and then those that GPTQModel and AutoRound give for some modules."""
    tables = (table for name in ("dynamic", "extra_config") if isinstance(table := settings.get(name), dict))
    return [settings, *(one for table in tables for one in table.values() if isinstance(one, dict))]


def _fp8(settings: dict[str, Any]) -> Scheme:
    semantics = settings.get("weight_scale_semantics")
    for one in _levels(settings):
        if (own := one.get("weight_scale_semantics", semantics)) != semantics or own not in (None, "inverse"):
            raise ValueError(f"by fp8 with weight_scale_semantics {own}")
    # Only GPTQModel writes that key, and its checkpoints state nothing about activations.
    activations = None if semantics else "fp8_e4m3"
    return Scheme("fp8", 8, settings, activations, "fp8_e4m3" if settings.get("kv_cache_scheme") else None)


def _integers(settings: dict[str, Any], method: Literal["gptq", "awq"], packing: str) -> Scheme:
    packing = "marlin" if settings.get("is_marlin_format") else packing
    packing = "llm-awq" if settings.get("backend") == "llm-awq" else packing
    if packing not in (("", "gptq", "gptq_v2") if method == "gptq" else ("", "gemm")):
        raise ValueError(f"by {method} and packed for {packing}")
    widths = [settings.get("bits") or settings["w_bit"]]
    widths += [one["bits"] for one in _levels(settings)[1:] if one.get("bits") not in (None, 16, 32)]
    for bits in widths:
        if bits not in ((2, 4, 8) if method == "gptq" else (4,)):
            raise ValueError(f"by {method} to {bits} bits" + " in some modules" * (bits != widths[0]))
    for one in _levels(settings):
        if (words := one.get("pack_dtype", "int32")) != "int32":
            raise ValueError(f"by {method} with pack_dtype {words}")
        if (one.get("act_bits") or 16) < 16:
            raise ValueError(f"by {method} with act_bits {one['act_bits']}")
    return Scheme(method, min(widths), {**settings, "packing": packing})


def _compressed(settings: dict[str, Any]) -> Scheme:
    if settings.get("transform_config"):
        raise ValueError("by compressed-tensors with transforms, such as rotations")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError(f"by compressed-tensors and stored as {settings['sparsity_config']['format']}")
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
    weights = [group["weights"] for group in groups if group.get("weights")]
    for group in (group for group in groups if group.get("weights")):
        # `quantization_status` does not tell: packed checkpoints say "frozen" as well as "compressed".
        if (stored := group.get("format") or settings.get("format")) in (None, "dense", "fakequant", "marlin-24"):
            raise ValueError(f"by compressed-tensors and saved in the format {stored}")
        if (order := group["weights"].get("actorder")) in (True, "group", "dynamic"):
            raise ValueError(f"by compressed-tensors with actorder {order}")
    inputs = (_eight_bits(group.get("input_activations")) for group in groups)
    activations = max(filter(None, inputs), default=None)  # int8 sorts last, and is the coarser
    return Scheme(
        "compressed-tensors",
        min((one["num_bits"] for one in weights), default=16),
        settings,
        activations,
        _eight_bits(settings.get("kv_cache_scheme")),
    )


def _eight_bits(arguments: dict[str, Any] | None) -> str | None:
    """The `quant` value for an 8-bit scheme.

    Fewer bits cannot be emulated, so a healthy engine would look like drift.
    """
    if not arguments or arguments["num_bits"] > 8:
        return None
    if arguments["num_bits"] < 8:
        raise ValueError(f"by compressed-tensors, with activations or KV in {arguments['num_bits']} bits")
    return "fp8_e4m3" if arguments["type"] == "float" else "int8"
