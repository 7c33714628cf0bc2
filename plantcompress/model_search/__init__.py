"""Search for the most accurate model within a budget and a deadline, using the pipeline's stages."""
