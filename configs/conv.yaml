# A causal convolution, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: conv
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
