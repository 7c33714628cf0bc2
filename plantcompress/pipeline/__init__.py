"""Expand a recipe into a graph of models, build them through the cache, and publish the run."""
