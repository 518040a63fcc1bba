"""A policy as an ONNX file, which plays without torch or marl."""
