"""The interpreter's arithmetic, mended where it is not a card's: narrow floats, casts, NaN, booleans and libdevice."""

from collections.abc import Callable, Sequence
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from difftest.backend import SimulatedRun

from .libdevice import APPROXIMATE, EXACT, fma, name_of

FUSED = "products are fused with sums"
_ULP = 2
ERRORS = {f"libdevice's results are {_ULP} ULP {way}": to for way, to in (("higher", np.inf), ("lower", -np.inf))}
# The interpreter holds these as unsigned integers.
_NARROW = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}


def numbers(handle: TensorHandle) -> np.ndarray:
    narrow = _NARROW.get(handle.dtype.scalar.name)
    data: np.ndarray = handle.data.view(narrow).astype(np.float32) if narrow else handle.data
    return data


def rounded(data: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """To the nearest, and to even on a tie. A card's casts to 8 bits saturate."""
    scalar = dtype.scalar
    if narrow := _NARROW.get(scalar.name):
        largest = float(ml_dtypes.finfo(narrow).max)
        data = (np.clip(data, -largest, largest) if scalar.is_fp8() else data).astype(narrow)
        return TensorHandle(data.view(_get_np_dtype(scalar)), scalar)
    return TensorHandle(data.astype(_get_np_dtype(scalar), copy=False), scalar)


def _truncated(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A card's cast to an integer saturates, and takes NaN to zero."""
    limits, wide = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32), data.astype(np.float64)
    inside = np.where(np.isnan(wide) | (wide >= limits.max), 0, np.maximum(wide, limits.min)).astype(limits.dtype)
    return np.where(wide >= limits.max, limits.dtype.type(limits.max), inside)


class Arithmetic(InterpreterBuilder):
    def __init__(self, run: SimulatedRun) -> None:
        super().__init__()
        self._run = run

    def _constant(self, dtype: tl.dtype, value: float) -> TensorHandle:
        """An integer that is out of range wraps around."""
        return rounded(np.array([value]), dtype)

    get_all_ones_value = partialmethod(_constant, value=-1)
    get_bf16 = partialmethod(_constant, tl.bfloat16)
    get_int8, get_uint8 = partialmethod(_constant, tl.int8), partialmethod(_constant, tl.uint8)
    get_int16, get_uint16 = partialmethod(_constant, tl.int16), partialmethod(_constant, tl.uint16)
    get_uint32, get_uint64 = partialmethod(_constant, tl.uint32), partialmethod(_constant, tl.uint64)

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        data = numbers(source)
        is_truncated = data.dtype.kind == "f" and dtype.scalar.is_int() and not dtype.scalar.is_bool()
        return rounded(_truncated(data, _get_np_dtype(dtype)) if is_truncated else data, dtype)

    def create_fp_to_fp(self, source: TensorHandle, dtype: tl.dtype, rounding: Any) -> TensorHandle:
        return self.cast_impl(source, dtype)

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Callable[..., np.ndarray]) -> TensorHandle:
        x, y = numbers(left), numbers(right)
        if x.dtype == bool and op in (np.add, np.subtract):  # one bit wraps around
            op = np.logical_xor
        result = op(x, y)
        return rounded(result, tl.int1 if result.dtype == bool else left.dtype)

    def unary_op(self, operand: TensorHandle, op: Callable[..., np.ndarray]) -> TensorHandle:
        data = numbers(operand)
        return rounded(op(data.astype(np.float64) if data.dtype.kind == "f" else data), operand.dtype)

    def create_minnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self.binary_op(left, right, np.fmax)

    def create_clampf(self, x: TensorHandle, low: TensorHandle, high: TensorHandle, keeps_nan: Any) -> TensorHandle:
        larger, smaller = (np.fmax, np.fmin) if keeps_nan == tl.PropagateNan.NONE else (np.maximum, np.minimum)
        return self.binary_op(self.binary_op(x, low, larger), high, smaller)

    def create_erf(self, x: TensorHandle) -> TensorHandle:
        return self._call("erf", [x], x.dtype)

    def create_rsqrt(self, x: TensorHandle) -> TensorHandle:
        return self._call("rsqrt", [x], x.dtype)

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return self._call("fma", [x, y, z], z.dtype)

    def create_fmul(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        product = self.binary_op(left, right, np.multiply)
        product.set_attr("factors", (numbers(left), numbers(right)))
        return product

    def create_fadd(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self._sum(left, right, 1)

    def _sum(self, left: TensorHandle, right: TensorHandle, sign: int) -> TensorHandle:
        """Triton's compiler may fuse it with a product."""
        for product, other, its_sign, others_sign in ((left, right, 1, sign), (right, left, sign, 1)):
            if "factors" in product.attr:
                self._run.doubts.add(FUSED)
                if self._run.doubt == FUSED:
                    x, y = product.attr["factors"]
                    return rounded(fma(its_sign * x, y, others_sign * numbers(other)), left.dtype)
        return self.binary_op(left, right, np.add if sign > 0 else np.subtract)

    def create_fsub(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        return self._sum(left, right, -1)

    def _call(self, symbol: str, operands: Sequence[TensorHandle], dtype: tl.dtype) -> TensorHandle:
        name, arrays = name_of(symbol), list(map(numbers, operands))
        if name in EXACT:
            return rounded(EXACT[name](*arrays), dtype)
        self._run.doubts.update(ERRORS)
        data = numbers(rounded(APPROXIMATE[name](*(array.astype(np.float64) for array in arrays)), dtype))
        for _ in range(_ULP if self._run.doubt in ERRORS else 0):
            # Zeros, infinities and NaN are documented, and exact.
            moved = np.nextafter(data, data.dtype.type(ERRORS[str(self._run.doubt)]))
            data = np.where(np.isfinite(data) & (data != 0), moved, data)
        return rounded(data, dtype)

    def create_extern_elementwise(
        self, library: str, path: str, symbol: str, operands: Sequence[TensorHandle], dtype: tl.dtype, is_pure: bool
    ) -> TensorHandle:
        return self._call(symbol, operands, dtype)

    def create_inline_asm(
        self, text: str, constraints: str, operands: Sequence[TensorHandle], dtypes: Sequence[tl.dtype], *_: Any
    ) -> Any:
        """One instruction, whose operands are in order."""
        instruction, rest = text.partition(" ")[::2]
        is_plain = rest.rstrip(";") == ", ".join(f"${n}" for n in range(len(operands) + 1))
        result = self._call(instruction if is_plain else text, operands, dtypes[0])
        return SimpleNamespace(get_result=lambda _: result)
