# Test-time methods on a real model, at twice its training length; needs posx[pretrained]
# yaml-language-server: $schema=./posx.schema.json
recipe: 2
model: {pretrained: EleutherAI/pythia-70m}  # a 170 MB download; or a folder
task: {name: text, scored: 512}
eval: {lengths: [1x, 2x], examples: 6, extend: [yarn, rerope, window]}
