"""From rows to series, intervals and comparisons."""
