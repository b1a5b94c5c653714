# T5 and ALiBi on copy, on enough seeds to say how often each reaches 256 tokens
# yaml-language-server: $schema=../posx.schema.json
task: copy
eval: {lengths: [64, 128, 256, 512]}
grid:
  seed: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29]
  encoding: [t5, alibi]
report: {baseline: alibi}
