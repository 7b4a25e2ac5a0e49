# The defaults of every cell, written by tools/write_keys.py. docs/config.md describes each key.
defaults:
  - _self_
  - model: smollm2
  - prefill: transformers
  - server: null
  - engine: null

model:
  id: null
  revision: null     # the cached one, or main
  remote_code: false

adapter: null
earlier: []
width: 128
padding: right
context: null        # the smallest that fits
block_size: 16
batch: 1
concurrency: 1
precision: auto      # [found from the evidence](verdict.md#the-precision); `bf16` for the built-in route, and for an engine that names the key
device: cpu
prompts: plain
input: auto          # 128 for the bundled plain-text sets; other prompts run as written
edge: null
output: 32
requests: null       # the largest of 3, batch and concurrency
repeats: 1
eos: continue
thinking: false
temperature: 0
top_k: null
top_p: 1
workload: single
workload_block: 16
workload_length: 48

prefill:
  name: null
  device: null       # the cell's
  precision: null    # the cell's
  attention: null    # the model's
  matmul: null       # the bits of torch's own
  backend: null
  command: null
  timeout: 600

reference:
  device: null       # the cell's; for an engine, a server or a log, a GPU that nothing else uses, if one has room
  width: null
  attention: null    # the model's
  matmul: null       # the bits of torch's own
  stream: auto
  server: null
  url: null
  model: null        # the only one that it lists
  api_key_env: null

probes: auto

probe:
  widths: []
  prefix: null

activations: auto

activation:
  map: null

keep_kv: false
keep_traces: false
side: null           # each that the file holds

quant:
  source: null
  weights: null
  kv: auto           # what the checkpoint states
  activations: auto  # what the checkpoint states

server:
  name: null
  url: null
  compare_url: null
  model: null        # the only one that it lists
  api_key_env: null
  timeout: 300
  retries: 3
  logprobs: 20
  allow_cached: false

kv:
  layout: null
  rope: null
  length: null
  ids: null
  blocks: null
  row: null
  dtype: null
  model: null

engine:
  name: null
  python: null       # driftmatrix's own
  timeout: 1800
  options: {}

# These hold for a whole run, and cannot be axes.
gate: noise
edges: null
out: null            # a new folder under outputs/
timeout: 7200
workers: null        # 2, or joblib's n_jobs
threads: null        # the cores, divided among workers
reuse_mb: 4096

hydra:
  output_subdir: null
  job:
    name: driftmatrix
