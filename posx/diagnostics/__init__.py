"""Looking at encodings, tasks and runs: `posx check` and `posx show`."""
