"""ONNX Runtime, reached as its users reach it: through torch's own exporter. See docs/onnxruntime.md."""

import os

# Official builds upload telemetry, and the switch in their API can come too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from .adapter import OnnxRuntime

__all__ = ["OnnxRuntime"]
