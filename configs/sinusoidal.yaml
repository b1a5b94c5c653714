# Sinusoids added to the embeddings, on copy
encoding: {name: sinusoidal, base: 10000}
task: copy
seed: 0
# Every other key has a default: the recipe that all encodings share. docs/configs.md lists them.
