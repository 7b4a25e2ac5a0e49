# yaml-language-server: $schema=matrix.schema.json
# A server or an engine under traffic that uses its cache, and a server's own tokenizer and template.
set: {input: 48, output: 16, requests: 2, workload_length: 24, edges: auto}
axes:
  workload: [repeat, prefix, turns, branch, cancel, long]
include:
  - {workload: single, probes: [front_end, prefix_cache]}
