# yaml-language-server: $schema=matrix.schema.json
# Serving-sized requests through a producer compiled for one large width.
set: {width: 8192, context: 9216, repeats: 3}
axes:
  input: [128, 8064]
  output: [32, 128]
  concurrency: [1, 4]
