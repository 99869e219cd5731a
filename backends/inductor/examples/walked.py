"""Candidates for a tree of `PatternExpr`: each call is made in eager, with open arguments that it accepts."""

import operator
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._inductor import pattern_matcher as pm
from torch._ops import OpOverload
from torch.fx.node import map_aggregate
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._pytree import tree_leaves, tree_map_only

from difftest.backend import InvalidCall, flatten, resolve

from .arguments import Chooser
from .candidates import Candidate, Faker
from .origins import ORIGINS, needs_another_batch, takes_constants

_TRIES_FOR_A_CALL = 12
_FILLER = torch.ops.aten.neg.default
# These hand their arguments to a library unchecked, so a wrong guess would corrupt the process.
_UNCHECKED = ("mkldnn_", "cudnn_", "miopen_")


class _DeadEnd(Exception):
    """Eager accepts none of the arguments that were tried for a call."""


class _Step(NamedTuple):
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any


def _is_writable(op: Any) -> bool:
    """Whether a program can hold it, or what Inductor makes it from."""
    if op is operator.getitem or str(op) in ORIGINS:
        return True
    if not isinstance(op, OpOverload) or op.namespace != "aten" or any(p.is_out for p in op._schema.arguments):
        return False
    try:
        return resolve(str(op)) is op and not op.__name__.startswith(_UNCHECKED)
    except InvalidCall:
        return False


def _parts(pattern: Any) -> list[Any]:
    if isinstance(pattern, pm.MultiOutputPattern):
        return [each for each in pattern.outputs if each is not None]
    if isinstance(pattern, pm.RepeatedExpr):
        return [pattern.inner_pattern]
    if isinstance(pattern, pm.ListOf):
        return [pattern.pattern]
    return tree_leaves([getattr(pattern, "args", ()), getattr(pattern, "kwargs", {})])


def calls_in(pattern: Any) -> list[Any]:
    """The patterns of the tree's calls, each once."""
    found: dict[pm.PatternExpr, None] = {}
    waiting = [pattern]
    while waiting:
        if isinstance(each := waiting.pop(), pm.PatternExpr) and each not in found:
            found[each] = None
            waiting += _parts(each)
    return [each for each in found if isinstance(each, pm._TargetExpr)]


def is_walkable(pattern: pm.PatternExpr) -> bool:
    return all(any(map(_is_writable, call.fns)) for call in calls_in(pattern))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _in_eager(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return ORIGINS.get(str(op), op)(*args, **kwargs)


class _Draft:
    """Its values are the tensors themselves, told apart by identity."""

    def __init__(self, choices: random.Random, attempt: int) -> None:
        self._random, self._chooser = choices, Chooser(choices, attempt)
        self._made: dict[Any, Any] = {}
        """By the pattern of a call, and by the name of a keyword."""
        self._position = 0
        """In the list whose items are being made."""
        self.steps: list[_Step] = []

    def make(self, pattern: Any) -> Any:
        """The pattern with values in place of its calls. Its open arguments are left for the call that takes them."""
        if isinstance(pattern, list | tuple):
            return [self.make(each) for each in pattern]
        if isinstance(pattern, pm.MultiOutputPattern | pm.RepeatedExpr):
            return self.make(_parts(pattern))
        if isinstance(pattern, pm.ListOf):
            return [self._item(pattern.pattern, position) for position in range(2)]
        if isinstance(pattern, pm._TargetExpr) and pattern not in self._made:
            self._made[pattern] = self._call(pattern)
        return self._made[pattern] if isinstance(pattern, pm._TargetExpr) else pattern

    def _item(self, pattern: Any, position: int) -> Any:
        """The items of a list share only the calls that have several results."""
        before, self._position = set(self._made), position
        item = self.make(pattern)
        self._made = {key: v for key, v in self._made.items() if key in before or isinstance(v, list | tuple)}
        return item

    def _call(self, pattern: Any) -> Any:
        args = self.make(getattr(pattern, "args", ()))
        kwargs = {key: self.make(value) for key, value in getattr(pattern, "kwargs", {}).items()}
        ops = [op for op in dict.fromkeys(pattern.fns) if _is_writable(op)]
        if ops[0] is operator.getitem:
            source, index = self._made.get(pattern.args[0], []), args[1]
            return self._add(ops[0], [source, index if isinstance(index, int) else self._position], {})
        usual = [op for name in ("default", "Tensor") for op in ops if op._overloadname == name][:1] or ops
        for attempt in range(_TRIES_FOR_A_CALL):
            op = self._random.choice(usual if attempt < _TRIES_FOR_A_CALL // 2 else ops)
            if isinstance(pattern, pm._TargetExprVarArgs):
                args = [pm.Arg() for p in op._schema.arguments if not p.has_default_value() and not p.kwarg_only]
            named = dict(self._made)
            try:
                result = self._add(op, *self._filled(op, args, kwargs, named))
            except _DeadEnd:
                continue
            self._made = named
            return result
        raise _DeadEnd

    def _filled(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], named: dict[Any, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        parameters = {parameter.name: parameter for parameter in op._schema.arguments}
        if len(args) > len(parameters) or not kwargs.keys() <= parameters.keys():
            raise _DeadEnd
        given = dict(zip(parameters, args, strict=False)) | kwargs
        if any(isinstance(value, Tensor) and "Tensor" not in str(parameters[n].type) for n, value in given.items()):
            raise _DeadEnd  # torch would take long to print the tensor in its error

        def fill(value: Any, parameter: torch.Argument, is_item: bool = False) -> Any:
            if isinstance(value, list):
                return [fill(item, parameter, True) for item in value]
            if not isinstance(value, pm.PatternExpr):
                return value
            key = getattr(value, "name", object())
            if key not in named:
                known = (named.get(v.name) if isinstance(v, pm.KeywordArg) else v for v in given.values())
                tensors = (each[0] if isinstance(each, list) and each else each for each in known)
                subject = next((each for each in tensors if isinstance(each, Tensor)), None)
                drawn = self._chooser.value(parameter, subject, op, getattr(value, "name", ""))
                named[key] = drawn[0] if is_item and isinstance(drawn, list) and drawn else drawn
            return named[key]

        for name, value in given.items():
            given[name] = fill(value, parameters[name])
        if args and (last := list(parameters.values())[len(args) - 1]).has_default_value():
            # A graph leaves such an argument out, so the pattern would not match.
            is_default = not isinstance(given[last.name], Tensor) and given[last.name] == last.default_value
            if is_default and isinstance(args[-1], pm.PatternExpr):
                raise _DeadEnd
        return list(given.values())[: len(args)], {key: given[key] for key in kwargs}

    def _add(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            result = tree_map_only(Tensor, Tensor.detach, _in_eager(op, args, kwargs))
        except (RuntimeError, ValueError, IndexError, TypeError):
            raise _DeadEnd from None
        self.steps.append(_Step(op, args, kwargs, result))
        return result

    def inputs(self) -> list[Tensor]:
        made = {id(leaf) for step in self.steps for leaf in flatten(step.result)}
        used = (leaf for step in self.steps for leaf in flatten([step.args, list(step.kwargs.values())]))
        return list({id(t): t for t in used if isinstance(t, Tensor) and id(t) not in made}.values())

    def compute(self, inputs: Sequence[Tensor]) -> None:
        """Make these the results of calls, since some patterns leave a graph's inputs alone."""
        self.steps[:0] = [_Step(_FILLER, [tensor.clone()], {}, tensor) for tensor in inputs if _is_float(tensor)]

    def use(self, outputs: Any) -> list[Any]:
        """Other outputs that are computed from these, since some patterns ask what their results are for."""
        whole = [outputs] if any(outputs is step.result for step in self.steps) else outputs
        return [self._add(_FILLER, [each], {}) if _is_float(each) else each for each in whole]

    def replay(self, inputs: Sequence[Any], call: Callable[[_Step, Any, Any], Any], outputs: Any) -> list[Any]:
        """With other values for the inputs, and `call` in place of each operator."""
        values = {id(old): new for old, new in zip(self.inputs(), inputs, strict=True)}

        def moved(value: Any) -> Any:
            if id(value) in values:
                return values[id(value)]
            return [moved(item) for item in value] if isinstance(value, list | tuple) else value

        for step in self.steps:
            values[id(step.result)] = call(step, moved(step.args), {k: moved(v) for k, v in step.kwargs.items()})
        return flatten(moved(outputs))


def walked(entry: pm.PatternEntry, choices: random.Random, attempt: int, is_frozen: bool) -> Candidate | None:
    draft = _Draft(choices, attempt)
    try:
        outputs = draft.make(entry.pattern)
        outputs = draft.use(outputs) if attempt % 4 > 1 else outputs
    except _DeadEnd:
        return None
    inputs = draft.inputs()
    weights = {id(each) for step in draft.steps if takes_constants(step.op) for each in step.args[1:]}
    variable = next((n for n, tensor in enumerate(inputs) if tensor.dim() > 1), 0) if is_frozen else None
    held = {id(tensor) for n, tensor in enumerate(inputs) if id(tensor) in weights or variable not in (None, n)}
    if attempt % 2:
        draft.compute([tensor for tensor in inputs if id(tensor) not in held])
        inputs = draft.inputs()
    constants = [n for n, tensor in enumerate(inputs) if id(tensor) in held]

    def function(*given: Tensor) -> list[Any]:
        return draft.replay(given, lambda step, args, kwargs: _in_eager(step.op, args, kwargs), outputs)

    def graph(fake: Faker) -> fx.Graph:
        module = torch.nn.Module()
        vars(module).update({f"x{n}": inputs[n] for n in constants})
        found = fx.Graph(owning_module=module)  # type: ignore[arg-type]

        def described(node: fx.Node, value: Any) -> fx.Node:
            node.meta["val"] = map_aggregate(value, lambda each: fake(each) if isinstance(each, Tensor) else each)
            if isinstance(value, Tensor):
                node.meta["tensor_meta"] = _extract_tensor_metadata(value)
            return node

        def call(step: _Step, args: Any, kwargs: Any) -> fx.Node:
            return described(found.call_function(step.op, tuple(args), kwargs), step.result)

        kinds = ["get_attr" if n in constants else "placeholder" for n in range(len(inputs))]
        given = [described(found.create_node(kinds[n], f"x{n}"), tensor) for n, tensor in enumerate(inputs)]
        found.output(tuple(draft.replay(given, call, outputs)))
        return found

    return Candidate(function, inputs, graph, constants, is_resized=any(needs_another_batch(s.op) for s in draft.steps))
