"""What `posx show` measures and draws."""
