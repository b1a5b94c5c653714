"""Attention under any encoding: its definition, its fast paths, and the layer."""
