"""Recording the ATen calls of running PyTorch code as traces. Importing this package does not import torch."""

from difftest.capture.context import Capture, capture

__all__ = ["Capture", "capture"]
