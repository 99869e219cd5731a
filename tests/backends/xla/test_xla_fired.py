"""What XLA's adapter says has fired."""

from difftest.backend import Target, Watch
from difftest.inputs import draw
from difftest.program import parse_program
from difftest_backends.xla import Xla

SINE = parse_program("x = T([8], f32)\nr = aten.sin.default(x)\nreturn r")
TWICE = parse_program(
    "x = T([8], f32)\na = aten.sin.default(x)\nb = aten.sin.default(x)\nr = aten.sub.Tensor(a, b)\nreturn r"
)


def fired(program, **options):
    backend, watch = Xla(Target(options=options)), Watch()
    with backend.watching(watch):
        backend.compile(program, draw(program))
    assert watch.fired < {each.name for each in backend.passes()}
    return watch.fired


def test_a_pass_fires_only_where_it_changes_the_module():
    assert "cse" in fired(TWICE) - fired(SINE) - fired(TWICE, xla_disable_hlo_passes="cse")
    # It reports a change every time.
    assert "layout-assignment" not in fired(SINE)


def test_a_users_own_dump_is_still_written(tmp_path):
    assert fired(TWICE, xla_dump_to=str(tmp_path)) == fired(TWICE)
    assert any("sine" in path.read_text() for path in tmp_path.glob("*after_optimizations.txt"))
