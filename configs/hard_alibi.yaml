# Short windows on half of the heads, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: hard_alibi
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
