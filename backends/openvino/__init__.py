"""OpenVINO's PyTorch frontend and its CPU plugin. See docs/other-compilers.md."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from difftest.backend import ExportBackend, Result

_NOISE = re.compile(
    r"Check '.*' failed at \S+|Exception from \S+|FrontEnd API failed with \w+:|Model wasn't fully converted\.|"
    r"Failed operations detailed log:|Exception happened during conversion of .*|Summary:(?s:.*)|-- "
)


class _Folded:
    """The model with constants for inputs, folded by the operators' reference implementations. No plugin takes part."""

    def __init__(self, converted: Any, steps: Any) -> None:
        (self.model, self.positions), self.ov = converted, steps.ov
        self.load = lambda arrays: [steps.to_tensor(arrays[n]) for n in self.positions]
        self.fetch = lambda tensors: list(map(steps.to_array, tensors))

    def declared(self, tensors: list[Any]) -> list[Any]:
        return [self.ov.Tensor(y.element_type, y.shape) for y in self.model.outputs]

    def run(self, tensors: list[Any]) -> list[Any]:
        from openvino.passes import ConstantFolding, Manager

        model, passes = self.model.clone(), Manager()
        for parameter, tensor in zip(model.get_parameters(), tensors, strict=True):
            for reader in parameter.output(0).get_target_inputs():
                reader.replace_source_output(self.ov.op.Constant(tensor).output(0))
        passes.register_pass(ConstantFolding())
        passes.run_passes(model)
        results = self.declared(tensors)
        if not model.evaluate(results, tensors):
            raise NotImplementedError("an operator has no reference implementation")
        return results


class _Declared(_Folded):
    """Only the shapes and dtypes that the model declares. Many operators have no reference implementation."""

    run = _Folded.declared


class OpenVino(ExportBackend):
    steps = f"{__name__}.steps"
    install = "pip install '.[openvino]' in difftest's checkout"
    refusals = r"(?i)No conversion rule found|\bunsupported\b|(not|n't) (support|implemented)|has no FP64"
    project = "openvino"
    executed_as = "library"

    def versions(self) -> Mapping[str, str]:
        release, _, build = self.module.ov.__version__.partition("-")
        return {"openvino": release, "openvino build": build, **super().versions()}

    def complaint(self, error: Exception) -> str:
        lacking = re.search("No conversion rule found.*", str(error))
        return lacking[0] if lacking else " ".join(_NOISE.sub("", str(error)).split()) or type(error).__name__

    def code(self, converted: Any, compiled: Any) -> str:
        """The imported graph, then the plugin's, with the kernel that it chose for each node."""

        def lines(model: Any) -> list[str]:
            numbers = {op.get_name(): n for n, op in enumerate(model.get_ordered_ops())}
            found = []
            for op in model.get_ordered_ops():
                facts = op.get_rt_info()
                chosen = [facts[key].astype(str) for key in ("layerType", "primitiveType") if key in facts]
                reads = ", ".join(f"%{numbers[x.get_node().get_name()]}" for x in op.input_values())
                gives = ", ".join(f"{y.element_type.get_type_name()}{y.partial_shape}" for y in op.outputs())
                found.append(
                    f"%{numbers[op.get_name()]} = {':'.join(chosen) or op.get_type_name()}({reads}) -> {gives}"
                )
            return found

        return "\n".join(["# imported", *lines(converted[0]), "# compiled", *lines(compiled.model.get_runtime_model())])

    def references(self, failure: Result) -> Mapping[str, Callable[[Any], Any]]:
        found: dict[str, Any] = {"OpenVINO's reference operators": functools.partial(_Folded, steps=self.module)}
        if failure.kind in ("shape", "dtype"):
            found["no kernel run"] = functools.partial(_Declared, steps=self.module)
        return found
