"""A case in eager, for the baseline and for adapters' experiments."""

from difftest.aten import to_graph
from difftest.aten.autograd import with_backward
from difftest.aten.interpret import with_autocast
from difftest.backend.protocol import Executable
from difftest.program import Program


def in_eager(program: Program, device: str) -> Executable:
    """The program on torch's own kernels. It takes every call, in either mode."""
    return Executable(with_backward(program, with_autocast(program, device, to_graph(program, device).forward)))
