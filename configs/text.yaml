# The six main encodings on the bytes of Python's standard library, 1 seed
# yaml-language-server: $schema=./posx.schema.json
task: text  # or your own, as in {name: text, path: corpus/}
eval: {lengths: [64, 128, 256, 512, 1024]}
grid:
  encoding: [sinusoidal, learned, shaw, t5, rope, alibi]
