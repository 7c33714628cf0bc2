"""Structured pruning of channels, MLP units and attention heads."""
