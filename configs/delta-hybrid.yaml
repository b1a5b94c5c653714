# A recurrent layer under attention with no encoding, on copy and recall, 3 seeds
# yaml-language-server: $schema=./posx.schema.json
encoding: {name: gated_delta, layers: [0]}
grid:
  task: [copy, recall]
  seed: [0, 1, 2]
