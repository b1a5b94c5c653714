# pythia-70m under the methods of the preset, with more targets in each text
# yaml-language-server: $schema=../posx.schema.json
model: {pretrained: EleutherAI/pythia-70m}
eval:
  lengths: [1x, 2x]
  extend: [yarn(factor=4), dynamic(factor=4), rerope, self_extend, jet_long, window(sinks=4)]
grid:
  - {task: needle, eval.examples: 21}
  - {task: [{name: text, scored: 2048}], eval.examples: 8}
