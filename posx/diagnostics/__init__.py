"""Looking at encodings, tasks and runs: `posx check`, `show`, `list` and `sample`."""
