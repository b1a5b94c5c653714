# RoPE on half of each head, on copy
# yaml-language-server: $schema=./posx.schema.json
recipe: 2
encoding: {name: rope, fraction: 0.5}
task: copy
seed: 0
# Every other key takes its value from the recipe. docs/configs.md lists them.
