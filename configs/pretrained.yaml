# Which method runs a real model past its length, by needles found and bits per byte
# yaml-language-server: $schema=./posx.schema.json
model: {pretrained: EleutherAI/pythia-70m}  # a 170 MB download; or a folder
eval:
  lengths: [1x, 2x]
  extend: [yarn(factor=4), dynamic(factor=4), rerope, self_extend, jet_long, window(sinks=4)]
grid:
  - {task: needle, eval.examples: 21}
  - {task: text, eval.examples: 8}
