# RoPE on half of each head, on copy
encoding: {name: rope, fraction: 0.5}
task: copy
seed: 0
# Every other key has a default: the recipe that all encodings share. docs/configs.md lists them.
