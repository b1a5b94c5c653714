recipe: 2
model: {width: 16, heads: 4}
train: {length: 28, steps: 20, batch_size: 2, checkpoint_every: 10, log_every: 5}
eval: {lengths: [40], examples: 8}
grid:
  - {encoding: rope, eval.extend: [[yarn(factor=4), self_extend, jet_long, window(sinks=4)]]}
  - {encoding: [{name: pointer, look_cost: 0.03}, shaw, t5], task: reverse}
