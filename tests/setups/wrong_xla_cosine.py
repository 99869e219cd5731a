"""For --setup: JAX lowers a cosine to a hyperbolic tangent. In a program of sines, only the gradient has one."""

from jax import lax
from jax.interpreters import mlir

for platform in ("cpu", "cuda"):
    mlir.register_lowering(lax.cos_p, mlir.lower_fun(lambda x, **_: lax.tanh(x), multiple_results=False), platform)
