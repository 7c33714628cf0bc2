"""Export a model to the file formats that are deployed: ONNX, LiteRT and C."""
