# A minute or two on a laptop: six encodings on recall, 1 seed
# yaml-language-server: $schema=./posx.schema.json
task: recall
train: {length: 64}
eval: {lengths: [64, 128, 256, 512, 1024], examples: 128}
grid:
  encoding: [shaw, sinusoidal, learned, t5, rope, alibi]
