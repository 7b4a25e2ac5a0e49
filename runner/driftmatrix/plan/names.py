"""The names that a config may choose. Each is a file of that name in the package that runs it."""

from typing import Literal

Precision = Literal["bf16", "head_fp32", "fp16", "fp32"]
PRECISIONS: tuple[Precision, ...] = ("bf16", "head_fp32", "fp16", "fp32")  # coarsest first

Rounding = Literal["eager", "sdpa", "summing", "routing", "state", "coarser", "pixels"]
"""Stock ways to compute a model at one precision that round otherwise than the reference."""

Side = Literal["rollout", "trainer"]
SIDES: tuple[Side, ...] = ("rollout", "trainer")

PRESETS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
"""The short names of `conf/model/`, for the keys that name a model and are no config group."""

PRODUCERS = ("transformers", "graph", "onnxruntime", "openvino", "command")
TORCH_PRODUCERS = ("transformers", "graph")
GRAPH_PRODUCERS = ("graph", "onnxruntime", "openvino")
SERVERS = ("llamacpp", "vllm", "sglang", "furiosa", "openai", "ollama")
WORKLOADS = ("single", "repeat", "prefix", "turns", "branch", "cancel", "long")
TURNS, TURN_TOKENS = 3, 12
"""A conversation has this many turns, and each later one adds this many tokens of the user's."""
TEXT_SETS = ("plain", "holdout")
PROMPT_SETS = (*TEXT_SETS, "chat", "images")

RERUNS = ("repeat", "kv_repeat", "prefix_cache", "lane_reuse", "solo")
"""The probes that only run live again, unchanged or as it is really used. What befalls such a run befalls the cell."""

# Cheapest first: `probes=auto` goes in this order.
PROBES = (
    "kv_repeat",
    "padded_prefill",
    "matched_prefill",
    "kv_replay",
    "repeat",
    "prefix_cache",
    "solo",
    "compare",
    "forced_prefix",
    "lane_reuse",
    "importers",
    "head_precision",
    "front_end",
)
