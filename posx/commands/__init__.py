"""What each command does. The command line and `posx.*` are shells around these."""
