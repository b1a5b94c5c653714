# Short windows on half of the heads, on copy
encoding: hard_alibi
task: copy
seed: 0
# Every other key has a default: the recipe that all encodings share. docs/configs.md lists them.
