"""Finds the objects that recur in a collection of unlabelled images.

Names load on first use: every worker imports this file, and so does `findling --help`.
"""

import os

import lazy_loader

# ONNX Runtime and huggingface_hub send telemetry unless this is set before they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
