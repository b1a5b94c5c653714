# Two models under the methods of the preset, with more targets in each text
# yaml-language-server: $schema=../posx.schema.json
eval:
  extend: [yarn(factor=4), dynamic(factor=4), rerope, self_extend, jet_long, window(sinks=4)]
x-needles: &needles {task: needle, eval.examples: 21}
x-texts: &texts {task: [{name: text, scored: 2048}], eval.examples: 8}
x-pythia: &pythia {model.pretrained: EleutherAI/pythia-70m, eval.lengths: [[1x, 2x, 4x]]}
x-smol: &smol {model.pretrained: HuggingFaceTB/SmolLM-135M, eval.lengths: [[1x, 2x]]}
grid:
  - {<<: [*pythia, *needles]}
  - {<<: [*pythia, *texts]}
  - {<<: [*smol, *needles]}
  - {<<: [*smol, *texts]}
