"""Post-training and quantization-aware int8 quantization, with mixed precision."""
