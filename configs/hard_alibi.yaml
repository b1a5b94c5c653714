# Short windows on half of the heads, on copy
# yaml-language-server: $schema=./posx.schema.json
recipe: 2
encoding: hard_alibi
task: copy
seed: 0
# Every other key takes its value from the recipe. docs/configs.md lists them.
