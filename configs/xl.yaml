# Transformer-XL's relative terms, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: xl
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
