"""Pretrained networks: finding their weights, and running them with ONNX Runtime."""
