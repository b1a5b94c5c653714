# No encoding, the control, on copy
encoding: nope
task: copy
seed: 0
# Every other key has a default: the recipe that all encodings share. docs/configs.md lists them.
