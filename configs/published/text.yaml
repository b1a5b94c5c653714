# text.yaml on 3 seeds, with the control, the hybrid and pointer
# yaml-language-server: $schema=../posx.schema.json
task: text
eval: {lengths: [64, 128, 256, 512, 1024]}
grid:
  seed: [0, 1, 2]
  encoding:
    - sinusoidal
    - learned
    - shaw
    - t5
    - rope
    - alibi
    - nope
    - {name: rope, window: 8, layers: [0]}
    - pointer
    - {name: mix, parts: [{name: pointer, layers: [0]}, {name: rope, layers: [1]}]}
