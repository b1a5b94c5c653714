# Windowed RoPE in the first layer, and global attention with no encoding in the second
# yaml-language-server: $schema=./posx.schema.json
encoding: {name: rope, window: 8, layers: [0]}
task: copy
seed: 0
