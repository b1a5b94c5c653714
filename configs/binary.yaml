# The bits of the position added to the embeddings, on copy
encoding: binary
task: copy
seed: 0
# Every other key has a default: the recipe that all encodings share. docs/configs.md lists them.
