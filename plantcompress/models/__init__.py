"""Architectures, their registry, and model construction and serialization."""
