# Two real models under each test-time method, at 2 and 4 times their training length
# yaml-language-server: $schema=../posx.schema.json
recipe: 2
x-text: &text {name: text, scored: 2048}
x-recall: &recall {name: recall, pairs: 256, queries: 256, keys: 256, values: 512}
eval: {lengths: [1x, 2x, 4x], extend: [linear, ntk, yarn, rerope, window]}
# Long examples are slow on a CPU, so there are few, and each has many targets.
grid:
  - {model.pretrained: EleutherAI/pythia-70m, task: [*text], eval.examples: 4}
  - {model.pretrained: EleutherAI/pythia-70m, task: [*recall], eval.examples: 2}
  - model.pretrained: HuggingFaceTB/SmolLM-135M
    task: [*text, *recall]
    eval.examples: 2
