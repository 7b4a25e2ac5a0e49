set: {input: 8, output: 16, requests: 1, keep_kv: true, prefill.precision: fp32}
axes:
  width: [4]
zip:
  - {padding: [left], context: [32]}
exclude:
  - {width: 5}
probes: [forced_prefix, importers, solo]
