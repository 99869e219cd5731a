"""From a recorded program to a runnable one, and seeded values for its inputs."""

from difftest.inputs.drawing import draw
from difftest.inputs.editing import NotRunnable
from difftest.inputs.preparing import Prepared, prepare, validate
from difftest.inputs.profiles import Draw, draws
from difftest.inputs.tensors import copy_of

__all__ = ["Draw", "NotRunnable", "Prepared", "copy_of", "draw", "draws", "prepare", "validate"]
