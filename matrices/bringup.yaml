# yaml-language-server: $schema=matrix.schema.json
# First light on a new device: a static prefill graph, a checked handover, and a short decode.
set:
  prefill: graph
  prompts: chat
  thinking: false
  input: null
  requests: 3
  width: 128
  batch: 1
  context: 512
  output: 16
  eos: continue
probes: [importers]
