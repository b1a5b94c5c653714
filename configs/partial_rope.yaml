# RoPE on half of each head, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: {name: rope, fraction: 0.5}
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
