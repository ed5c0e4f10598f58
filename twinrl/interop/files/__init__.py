"""Check an ONNX or LiteRT file, whoever wrote it, against a model."""
