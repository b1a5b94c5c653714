# T5's bucketed bias, on copy
encoding: t5
task: copy
seed: 0
# Every other key has a default: the recipe that all encodings share. docs/configs.md lists them.
