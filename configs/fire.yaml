# FIRE's learned bias, on copy
# yaml-language-server: $schema=./posx.schema.json
recipe: 2
encoding: fire
task: copy
seed: 0
# Every other key takes its value from the recipe. docs/configs.md lists them.
