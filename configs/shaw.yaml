# Shaw's relative key and value vectors, on copy
encoding: shaw
task: copy
seed: 0
# Every other key has a default: the recipe that all encodings share. docs/configs.md lists them.
