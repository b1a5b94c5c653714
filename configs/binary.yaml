# The bits of the position added to the embeddings, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: binary
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
