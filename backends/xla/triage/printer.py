"""A list of steps as the text of a function in `jax.lax`."""

import base64
import enum
import itertools
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import primitives

from difftest.backend import Declined

from ..rules.registry import BEYOND_NUMPY, is_float
from .steps import Block, Step, Value, Variable, block_of

_LONGEST_LIST = 256
_WINDOW = "{window_dimensions}, {window_strides}, {padding}, {base_dilation}, {window_dilation}"
_INDEXING = "indices_are_sorted={indices_are_sorted}, unique_indices={unique_indices}, mode={mode}"

# {0} is an operand, {all} is every operand, {rest} all but the first, and any other field is a parameter.
_FORMS = {
    **{name: f"lax.bitwise_{name}({{all}})" for name in ("and", "or", "xor", "not")},
    **{f"reduce_{name}": f"lax.reduce_{name}({{0}}, {{axes}})" for name in ("sum", "prod", "max", "min", "and", "or")},
    **{name: f"lax.{name}({{0}}, {{axis}}, {{reverse}})" for name in ("cumsum", "cumprod", "cummax", "cummin")},
    **{name: f"lax.{name}({{0}}, {{axes}}[0], {{index_dtype}})" for name in ("argmax", "argmin")},
    **{
        name: f"lax.{name.replace('-', '_')}({{all}}, {{dimension_numbers}}, {_INDEXING})"
        for name in ("scatter", "scatter-add", "scatter-mul", "scatter-max", "scatter-min")
    },
    "gather": f"lax.gather({{all}}, {{dimension_numbers}}, {{slice_sizes}}, {_INDEXING}, fill_value={{fill_value}})",
    "add_any": "lax.add({all})",
    "conj": "lax.conj({0})",
    "integer_pow": "lax.integer_pow({0}, {y})",
    "round": "lax.round({0}, {rounding_method})",
    "convert_element_type": "lax.convert_element_type({0}, {new_dtype})",
    "bitcast_convert_type": "lax.bitcast_convert_type({0}, {new_dtype})",
    "broadcast_in_dim": "lax.broadcast_in_dim({0}, {shape}, {broadcast_dimensions})",
    "iota": "lax.broadcasted_iota({dtype}, {shape}, {dimension})",
    "reshape": "lax.reshape({0}, {new_sizes}, {dimensions})",
    "squeeze": "lax.squeeze({0}, {dimensions})",
    "transpose": "lax.transpose({0}, {permutation})",
    "rev": "lax.rev({0}, {dimensions})",
    "tile": "jnp.tile({0}, {reps})",
    "concatenate": "lax.concatenate([{all}], {dimension})",
    "stack": "jnp.stack([{all}], {axis})",
    "unstack": "jnp.unstack({0}, axis={axis})",
    "split": "lax.split({0}, {sizes}, {axis})",
    "slice": "lax.slice({0}, {start_indices}, {limit_indices}, {strides})",
    "dynamic_slice": "lax.dynamic_slice({0}, [{rest}], {slice_sizes}, allow_negative_indices=False)",
    "dynamic_update_slice": "lax.dynamic_update_slice({0}, {1}, [{starts}], allow_negative_indices=False)",
    "pad": "lax.pad({all}, {padding_config})",
    "sort": "lax.sort([{all}], {dimension}, is_stable={is_stable}, num_keys={num_keys})",
    "top_k": "lax.top_k({0}, {k}, axis={axis})",
    "fft": "lax.fft({0}, {fft_type}, {fft_lengths})",
    "reduce_window_sum": f"lax.reduce_window({{0}}, np.zeros((), {{result_dtype}}), lax.add, {_WINDOW})",
    "dot_general": "lax.dot_general({all}, {dimension_numbers}, {precision}, {preferred_element_type})",
    "conv_general_dilated": "lax.conv_general_dilated({all}, {window_strides}, {padding}, {lhs_dilation}, "
    "{rhs_dilation}, {dimension_numbers}, feature_group_count={feature_group_count}, "
    "batch_group_count={batch_group_count}, precision={precision}, preferred_element_type={preferred_element_type})",
    "random_seed": "jax.random.key({0})",
    "random_fold_in": "jax.random.fold_in({all})",
    "random_split": "jax.random.split({0}, {shape})",
    "random_bits": "jax.random.bits({0}, {shape}, {result_dtype})",
    "random_wrap": "jax.random.wrap_key_data({0})",
    "random_unwrap": "jax.random.key_data({0})",
}


def literal(value: Any) -> str:
    """Python for a primitive's parameter, or for an array's elements."""
    if isinstance(value, enum.Enum):
        return f"lax.{type(value).__name__}.{value.name}"
    if isinstance(value, np.dtype):
        return f"jnp.{value.name}" if value in BEYOND_NUMPY else f"np.{value.type.__name__}"
    if isinstance(value, np.generic | np.ndarray):
        return literal(value.tolist())
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        kind = f"lax.{type(value).__name__}" if hasattr(value, "_fields") else ""
        return kind + _tuple(map(literal, value))
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, float):
        return "-nan" if math.isnan(value) and math.copysign(1, value) < 0 else repr(float(value))
    if value is None or isinstance(value, int | str):
        return repr(value)
    raise Declined(f"difftest cannot print a {type(value).__name__} as Python")


def _tuple(texts: Iterable[str]) -> str:
    items = list(texts)
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _scalar(x: np.ndarray) -> str:
    if x.dtype in BEYOND_NUMPY:
        return f"np.array({literal(x)}, {literal(x.dtype)})"
    is_short = is_float(x.dtype) and np.array(float(str(x[()])), x.dtype) == x
    return f"{literal(x.dtype)}({str(x[()]) if is_short else literal(x)})"


class _Fields(dict[str, str]):
    """A form's fields. Only the parameters that the form names need be printable."""

    def __init__(self, params: Mapping[str, Any], **texts: str) -> None:
        super().__init__(texts)
        self._params = params

    def __missing__(self, key: str) -> str:
        return literal(self._params[key])


class Printer:
    """The text needs `np`, `jax`, `jnp`, `lax`, `inf` and `nan`, then `imports` and `constants`."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self._constants: dict[str, str] = {}
        self._names: dict[Variable, str] = {}
        self._count = itertools.count()

    @property
    def constants(self) -> list[str]:
        return [f"{name} = {text}" for text, name in self._constants.items()]

    def function(self, name: str, block: Block, parameters: Mapping[Variable, str]) -> list[str]:
        self._names.update(parameters)
        body = [*self._body(block), f"return {_tuple(self._texts(block.outputs))}"]
        return _definition(name, parameters.values(), body)

    def _texts(self, values: Sequence[Value]) -> list[str]:
        return [self._names[value] if isinstance(value, Variable) else self._constant(value) for value in values]

    def _named(self, variables: Sequence[Variable]) -> list[str]:
        self._names.update((variable, f"v{next(self._count)}") for variable in variables)
        return self._texts(variables)

    def _constant(self, x: np.ndarray) -> str:
        if x.ndim == 0:
            return _scalar(x)
        dtype, shaped = literal(x.dtype), f".reshape{_tuple(map(str, x.shape))}" * (x.ndim > 1)
        if x.size > 1 and x.tobytes() == x.flat[:1].tobytes() * x.size:
            text = f"np.full({x.shape}, {literal(x.flat[0])}, {dtype})"
        elif x.dtype.kind == "i" and np.array_equal(x.ravel(), np.arange(x.size)):
            text = f"np.arange({x.size}, dtype={dtype}){shaped}"
        elif x.size <= _LONGEST_LIST:
            text = f"np.array({literal(x.ravel())}, {dtype}){shaped}"
        else:
            self.imports |= {"import base64", "import zlib"}
            packed = base64.b64encode(zlib.compress(x.tobytes())).decode()
            text = f"np.frombuffer(zlib.decompress(base64.b64decode({packed!r})), {dtype}){shaped}"
        return self._constants.setdefault(text, f"c{len(self._constants)}")

    def _body(self, block: Block) -> list[str]:
        lines: list[str] = []
        for step in block.steps:
            nested = {"scan": self._scan, "while": self._while, "reduce_window": self._reduce_window}.get(step.name)
            lines += nested(step) if nested else [self._assignment(step, self._call(step))]
        return lines

    def _assignment(self, step: Step, call: str) -> str:
        names = self._named(step.results)
        return f"{_tuple(names) if step.primitive.multiple_results else names[0]} = {call}"

    def _call(self, step: Step) -> str:
        operands = self._texts(step.operands)
        every, rest, starts = (", ".join(operands[first:]) for first in range(3))
        if step.name in _FORMS:
            params = {"result_dtype": step.results[0].dtype, **step.params}
            form = _FORMS[step.name].replace("{0}", "{first}").replace("{1}", "{second}")
            named = dict(zip(("first", "second"), operands, strict=False))
            return form.format_map(_Fields(params, all=every, rest=rest, starts=starts, **named))
        if hasattr(lax, step.name) and all(value is None for value in step.params.values()):
            return f"lax.{step.name}({every})"
        arguments = ", ".join([*operands, *(f"{key}={literal(value)}" for key, value in step.params.items())])
        for module, prefix in ((lax, "lax"), (primitives, "primitives")):
            for name in dir(module):
                if name.endswith("_p") and getattr(module, name) is step.primitive:
                    self.imports |= {"from jax.extend.core import primitives"} if module is primitives else set()
                    return f"{prefix}.{name}.bind({arguments})"
        raise Declined(f"JAX has no public name for its primitive {step.name}")

    def _nested(self, jaxpr: Any, captured: Sequence[Value], groups: Mapping[str, slice]) -> tuple[Block, list[str]]:
        """A body that closes over its first inputs, and unpacks the others from tuples."""
        block = block_of(jaxpr)
        self._names.update(zip(block.inputs, self._texts(captured), strict=False))
        own = block.inputs[len(captured) :]
        lines = [f"{_tuple(self._named(own[part]))} = {name}" for name, part in groups.items() if own[part]]
        return block, lines + self._body(block)

    def _scan(self, step: Step) -> list[str]:
        fixed, carried = step.params["num_consts"], step.params["num_carry"]

        def pair(texts: Sequence[str]) -> str:
            return f"{_tuple(texts[:carried])}, {_tuple(texts[carried:])}"

        groups = {"carry": slice(carried), "rows": slice(carried, None)}
        block, lines = self._nested(step.params["jaxpr"], step.operands[:fixed], groups)
        options = ", ".join(f"{key}={step.params[key]}" for key in ("length", "reverse", "unroll"))
        call = f"lax.scan(step, {pair(self._texts(step.operands[fixed:]))}, {options})"
        return [
            *_definition("step", groups, [*lines, f"return {pair(self._texts(block.outputs))}"]),
            f"{pair(self._named(step.results))} = {call}",
        ]

    def _while(self, step: Step) -> list[str]:
        first, second = step.params["cond_nconsts"], step.params["cond_nconsts"] + step.params["body_nconsts"]
        groups = {"carry": slice(None)}
        test, testing = self._nested(step.params["cond_jaxpr"], step.operands[:first], groups)
        body, working = self._nested(step.params["body_jaxpr"], step.operands[first:second], groups)
        return [
            *_definition("goes_on", groups, [*testing, f"return {self._texts(test.outputs)[0]}"]),
            *_definition("step", groups, [*working, f"return {_tuple(self._texts(body.outputs))}"]),
            self._assignment(step, f"lax.while_loop(goes_on, step, {_tuple(self._texts(step.operands[second:]))})"),
        ]

    def _reduce_window(self, step: Step) -> list[str]:
        half, operands = len(step.operands) // 2, self._texts(step.operands)
        groups = {"left": slice(half), "right": slice(half, None)}
        block, lines = self._nested(step.params["jaxpr"], [], groups)
        window = _WINDOW.format_map(_Fields(step.params))
        call = f"lax.reduce_window({_tuple(operands[:half])}, {_tuple(operands[half:])}, combine, {window})"
        returned = f"return {_tuple(self._texts(block.outputs))}"
        return [*_definition("combine", groups, [*lines, returned]), self._assignment(step, call)]


def _definition(name: str, parameters: Iterable[str], body: Sequence[str]) -> list[str]:
    return [f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in body)]
