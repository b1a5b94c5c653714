# Rotary positions, on copy
encoding: {name: rope, base: 10000, layout: interleaved}
task: copy
seed: 0
# Every other key has a default: the recipe that all encodings share. docs/configs.md lists them.
