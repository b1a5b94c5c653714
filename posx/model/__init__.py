"""The transformer and its attention, which name no encoding."""
