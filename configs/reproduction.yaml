# Unique copy with learned positions and a random offset, after lacoco-lab/length_generalization
encoding: {name: learned, random_offset: 304}
task: {name: copy, vocab: 150, unique: true, end_token: true}
model: {layers: 2, width: 64, heads: 1}
# A string of n symbols takes 2n + 2 tokens, so these are strings of 1 to 50.
train: {length: 102, length_skew: 1, steps: 6000, batch_size: 12}
eval:
  # Every seventh string length from 51 to 100, and from 101 to 150.
  lengths: [104, 118, 132, 146, 160, 174, 188, 202, 204, 218, 232, 246, 260, 274, 288, 302]
  examples: 256
grid:
  seed: [0, 1, 2]
