# Sinusoids added to the embeddings, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: {name: sinusoidal, base: 10000}
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
