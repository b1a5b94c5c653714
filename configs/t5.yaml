# T5's bucketed bias, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: t5
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
