"""Measure a model file, without torch: accuracy, robustness, cost, latency and energy."""
