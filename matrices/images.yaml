# yaml-language-server: $schema=matrix.schema.json
# A vision model on an engine or a server, with pictures that are drawn to provoke known faults.
set: {prompts: images, requests: 14, output: 24}
