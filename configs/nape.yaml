# ALiBi on half of the heads and nothing on the rest, on copy
encoding: nape
task: copy
seed: 0
# Every other key has a default: the recipe that all encodings share. docs/configs.md lists them.
