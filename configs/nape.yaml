# ALiBi on half of the heads and nothing on the rest, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: nape
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
