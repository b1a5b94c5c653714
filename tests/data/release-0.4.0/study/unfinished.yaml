recipe: 2
model: {width: 16, heads: 2}
train: {length: 28, steps: 20, batch_size: 2, checkpoint_every: 10, log_every: 5}
eval: {lengths: [40], examples: 8}
encoding: ./head_gate.py
task: recall
