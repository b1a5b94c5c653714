# Short windows on half of the heads, on copy
recipe: 2
encoding: hard_alibi
task: copy
seed: 0
# Every other key takes its value from the recipe. docs/configs.md lists them.
