from difftest.registry import choose_backends


def test_an_option_goes_to_a_backends_variants_or_to_the_one_named():
    specs = choose_backends(
        "inductor, inductor+dynamic,ort", ["inductor.cpp.simdlen=1", "inductor+dynamic.a=b=c", "ort.x=1"]
    )
    assert {spec.label: spec.options for spec in specs} == {
        "eager": {},
        "inductor": {"cpp.simdlen": "1"},
        "inductor+dynamic": {"cpp.simdlen": "1", "a": "b=c"},
        "onnxruntime": {"x": "1"},
    }
