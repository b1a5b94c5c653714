# ALiBi's linear bias, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: alibi
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
