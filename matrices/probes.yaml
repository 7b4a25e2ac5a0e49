# yaml-language-server: $schema=matrix.schema.json
# Every control probe, on a prompt shorter than the width and on one that goes in pieces.
set: {width: 128, output: 32, requests: 2, concurrency: 2, probe.widths: [64]}
axes:
  input: [100, 400]
probes: [matched_prefill, padded_prefill, kv_repeat, kv_replay, forced_prefix, head_precision, solo, lane_reuse]
