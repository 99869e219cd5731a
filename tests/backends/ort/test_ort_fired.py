"""What ONNX Runtime's adapter says has fired."""

from onnx import parser

from difftest.backend import Target, Watch, execute
from difftest.inputs import draw
from difftest.program import parse_program
from difftest_backends.ort import OnnxRuntime
from difftest_backends.ort.optimizers import all_optimizers, fired
from difftest_backends.ort.session import configure


def names(body, *variants, **options):
    head = '<ir_version: 10, opset_import: ["": 20]> g (float[2, 2] x, float[2, 2] w) => (float[2, 2] y)'
    settings = configure(Target(variants=frozenset(variants), options=options))
    found = set(fired(parser.parse_model(f"{head} {{ {body} }}"), settings))
    assert found < set(all_optimizers(settings))
    return found


def test_transformers_and_the_rules_inside_them():
    body = "a = Identity(x) t = Transpose(a) g = Gemm(t, w) r = Relu(g) y = Neg(r)"
    rest = {"Level1_RuleBasedTransformer", "GemmActivationFusion", "GemmTransposeFusion"}
    assert names(body) == {"EliminateIdentity", *rest}
    assert names("t = Transpose(x) g = Gemm(t, w) r = Relu(g) y = Neg(r)") == rest
    assert names(body, disabled_optimizers="GemmActivationFusion") == names(body) - {"GemmActivationFusion"}
    assert names("y = Neg(x)") == names(body, "noopt") == set()


def test_the_adapter_tells_a_watch():
    program = parse_program(
        "b = T([4], f32)\nx = T([4, 4], f32)\ng = aten.addmm.default(b, x, x)\nr = aten.relu.default(g)\nreturn r"
    )
    backend, watch = OnnxRuntime(Target()), Watch()
    with backend.watching(watch):
        backend.compile(program, draw(program))
    assert watch.fired == {"GemmActivationFusion"}


def test_examples_are_valid_and_named_after_optimisers():
    backend = OnnxRuntime(Target())
    examples = list(backend.pattern_examples())
    assert {name for name, _ in examples} < {each.name for each in backend.passes()}
    for _, program in examples:
        execute(program, draw(program), "cpu")
    for name in ("SkipLayerNormFusion", "DivMulFusion"):
        with backend.watching(watch := Watch()):
            backend.compile(program := dict(examples)[name], draw(program))
        assert name in watch.fired
