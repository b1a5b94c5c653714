# Rotary positions, on copy
# yaml-language-server: $schema=./posx.schema.json
recipe: 2
encoding: {name: rope, base: 10000, layout: interleaved}
task: copy
seed: 0
# Every other key takes its value from the recipe. docs/configs.md lists them.
