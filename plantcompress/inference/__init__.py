"""Run an exported model in ONNX Runtime, LiteRT or OpenVINO. This package does not import torch."""
