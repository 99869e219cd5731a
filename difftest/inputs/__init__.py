"""From a recorded program to a runnable one, and seeded values for its inputs."""

from difftest.inputs.drawing import draw, draw_calls
from difftest.inputs.editing import NotRunnable
from difftest.inputs.preparing import Prepared, prepare, validate
from difftest.inputs.profiles import Draw, draws
from difftest.inputs.tensors import copies, copy_of

__all__ = ["Draw", "NotRunnable", "Prepared", "copies", "copy_of", "draw", "draw_calls", "draws", "prepare", "validate"]
