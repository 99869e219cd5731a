"""Changing a tensor's precision without changing its NaNs, which torch's casts do."""

import torch
from torch import Tensor

from difftest.aten.dtypes import BITS
from difftest.program.nans import FRACTION_BITS

# The bits of a NaN's fraction. Each other dtype has one NaN of each sign.
_WIDTHS = {torch.float8_e5m2: 2, torch.bfloat16: 7, torch.float16: 10, torch.float32: 23}
_PLAIN = torch.tensor(torch.nan, dtype=torch.float64)


def bits_of(tensor: Tensor) -> Tensor:
    """A view of a real tensor as integers."""
    return tensor.view(BITS[tensor.element_size()])


def odd_nans(tensor: Tensor) -> Tensor:
    """Where a real tensor has a NaN with other bits than those that `nan` gives it."""
    return tensor.double().isnan() & (bits_of(tensor) != bits_of(_PLAIN.to(tensor.dtype)))


def widened(tensor: Tensor) -> Tensor:
    """In f64 or c128. A NaN keeps its sign, and its fraction starts with the same bits."""
    if tensor.is_complex():
        return torch.view_as_complex(widened(torch.view_as_real(tensor)))
    if tensor.dtype == torch.float64:
        return tensor.clone()
    wide, bits, plain = tensor.double(), bits_of(tensor).long(), bits_of(_PLAIN.to(tensor.dtype))
    width = _WIDTHS.get(tensor.dtype, 0)
    fraction = (bits % 2**width) << (FRACTION_BITS - width)
    # e5m2 alone makes something else of `nan`. A last bit, which it has no room for, tells the two apart.
    exact = (0x7FF << FRACTION_BITS) | fraction | (fraction == 1 << (FRACTION_BITS - 1))
    exact = torch.where(bits % 2**width == plain.long() % 2**width, bits_of(_PLAIN), exact)
    sign = bits >> (8 * tensor.element_size() - 1) << 63
    return torch.where(wide.isnan(), exact | sign, bits_of(wide)).view(torch.float64)


def narrowed(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """The reverse of `widened`. A payload loses the bits that do not fit, and is a plain NaN if none is left."""
    if wide.is_complex():
        return torch.view_as_complex(narrowed(torch.view_as_real(wide), dtype.to_real()))
    if dtype == torch.float64 or not wide.isnan().any():
        return wide.to(dtype)
    width, plain = _WIDTHS.get(dtype, 0), bits_of(_PLAIN.to(dtype)).long()
    fraction = (bits_of(wide) % 2**FRACTION_BITS) >> (FRACTION_BITS - width)
    is_plain = (fraction == 0) | ~odd_nans(wide.abs())
    exact = torch.where(is_plain, plain, (plain >> width << width) | fraction)
    exact -= (bits_of(wide) < 0).long() << (8 * dtype.itemsize - 1)
    rest = bits_of(wide.to(dtype))
    return torch.where(wide.isnan(), exact.to(rest.dtype), rest).view(dtype)
