# Shaw's relative key and value vectors, on copy
# yaml-language-server: $schema=./posx.schema.json
encoding: shaw
task: copy
seed: 0
# Every other key has its default. docs/configs.md lists them.
