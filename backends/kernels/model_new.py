"""A file's `ModelNew`, which stands in for a model as in KernelBench."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from difftest.backend import CompiledModel, Failed, Model, Unsupported, state_of, summary

# The same, for a reproducer.
IN_SCRIPT = """\
def compile_model(model):
    new = construct(module.ModelNew)
    ours, theirs = model.state_dict(), new.state_dict()
    if [x.shape for x in ours.values()] == [x.shape for x in theirs.values()] and ours.keys() != theirs.keys():
        ours = dict(zip(theirs, ours.values()))
    shared = {key: x for key, x in ours.items() if key in theirs and theirs[key].shape == x.shape}
    new.load_state_dict(shared, strict=False)
    return new
"""


def _counterparts(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, str]:
    """By name, or else by order. What has none keeps the values that the same seed gave it."""

    def form(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
        return tensor.shape, tensor.dtype

    if ours.keys() != theirs.keys() and list(map(form, ours.values())) == list(map(form, theirs.values())):
        return dict(zip(ours, theirs, strict=True))
    return {name: name for name, tensor in ours.items() if name in theirs and form(theirs[name]) == form(tensor)}


def stand_in(model: Model, model_new: Callable[..., torch.nn.Module]) -> CompiledModel:
    try:
        module = model.construct(model_new)
    except Exception as error:  # a call with other parameters raises in difftest's frame
        raise Failed(summary(error)) from error
    ours, theirs = state_of(model.module), state_of(module)
    names = _counterparts(ours, theirs)
    for name, other in names.items():
        theirs[other].detach().copy_(ours[name])
    trains = model.mode == "train" and any(tensor.requires_grad for tensor in ours.values())

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            outputs = module(*args, **kwargs)
        except NotImplementedError as error:
            raise Unsupported(str(error) or "ModelNew raised NotImplementedError") from None
        wanted = trains or (model.mode == "train" and any(getattr(x, "requires_grad", False) for x in args))
        floats = [y for y in tree_leaves(outputs) if isinstance(y, Tensor) and y.is_floating_point()]
        if wanted and floats and not any(y.requires_grad for y in floats):
            raise Unsupported("ModelNew has no backward pass")
        return outputs

    def state() -> dict[str, Tensor]:
        now = state_of(module)
        return {name: now[other] for name, other in names.items() if other in now}

    return CompiledModel(call, state)
