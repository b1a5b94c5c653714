# Transformer-XL's relative terms, on copy
recipe: 2
encoding: xl
task: copy
seed: 0
# Every other key takes its value from the recipe. docs/configs.md lists them.
