# Transformer-XL's relative terms, on copy
# yaml-language-server: $schema=./posx.schema.json
recipe: 2
encoding: xl
task: copy
seed: 0
# Every other key takes its value from the recipe. docs/configs.md lists them.
