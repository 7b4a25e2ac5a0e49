# yaml-language-server: $schema=matrix.schema.json
# A first look: the reference's own computation, then three healthy routes that may round differently.
set: {output: 24, edges: auto}
include:
  - {}
  - {width: 48}
  - {concurrency: 3}
  - {prefill.precision: fp32}
