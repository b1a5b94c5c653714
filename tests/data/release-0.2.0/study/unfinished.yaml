recipe: 2
model: {layers: 2, width: 8, heads: 2}
train: {length: 28, steps: 20, batch_size: 4, warmup_steps: 5, log_every: 5}
eval: {lengths: [40], examples: 16}
encoding: ./mine.py
