# yaml-language-server: $schema=matrix.schema.json
# Prompt lengths at which pieces and blocks begin and end. A small width keeps the prompts short.
set: {width: 32, block_size: 16, output: 18, requests: 2, concurrency: 2, edges: auto}
axes:
  input: boundaries
