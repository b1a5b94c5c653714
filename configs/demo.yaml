# A few minutes on a laptop: the six encodings on recall, 1 seed
task: recall
train: {length: 64}
eval: {lengths: [64, 128, 256, 512, 1024], examples: 128}
grid:
  encoding: [shaw, sinusoidal, learned, t5, rope, alibi]
