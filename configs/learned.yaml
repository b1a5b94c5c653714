# A trained vector for each position, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: learned
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
