"""Bounds on input, far above real use, so that a mistake is refused before it eats the machine."""

CONFIG_BYTES = 1_000_000
CONFIG_NODES = 100_000  # counted after aliases are expanded
CONFIG_DEPTH = 20
GRID_CELLS = 10_000
LENGTH = 1_048_576
METHODS = 100  # that the lists of one method's options give
LENGTHS = 1_000
PARAMETERS = 2_000_000_000
STEP_TOKENS = 2**26
EXAMPLES = 1_000_000
VOCAB = 1_048_576
