# ALiBi on half of the heads and nothing on the rest, on copy
# yaml-language-server: $schema=./posx.schema.json
recipe: 2
encoding: nape
task: copy
seed: 0
# Every other key takes its value from the recipe. docs/configs.md lists them.
