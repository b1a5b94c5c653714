# No encoding, the control, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: nope
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
