"""The defaults that follow the training length, as the search in docs/results.md chose them.

They are here, and not in their encodings' files, so that stored runs get labels without torch.
"""

from typing import Any

T5_BUCKETS = 32  # the paper's, and the most by default


def scaled_defaults(encoding: str, train_length: int) -> dict[str, Any]:
    # At short lengths T5 keeps its table of 12, as long as training reaches well past that.
    t5_distance = max(2, min(12, train_length // 2), 3 * train_length // 16)
    defaults: dict[str, dict[str, Any]] = {
        "shaw": {"clip": max(2, 3 * train_length // 16)},
        "t5": {"buckets": min(T5_BUCKETS, t5_distance), "max_distance": t5_distance},
        "fire": {"threshold": train_length / 4},
        "cope": {"positions": max(2, train_length // 8)},
    }
    return defaults.get(encoding, {})
