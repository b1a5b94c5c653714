# FIRE's learned bias, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: fire
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
