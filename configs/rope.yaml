# Rotary positions, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: {name: rope, base: 10000, layout: interleaved}
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
