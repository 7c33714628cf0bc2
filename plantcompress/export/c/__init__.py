"""Generate dependency-free C99 from a full-int8 model. This package does not import torch."""
