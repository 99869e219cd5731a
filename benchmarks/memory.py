"""Peak memory to draw, run and judge one full-size case, as a multiple of the case's own tensors.

python benchmarks/memory.py
"""

import resource
import subprocess
import sys

ROWS = {
    "aten.add.Tensor": "((T([128, 64, 112, 112], f16), T([128, 64, 112, 112], f16)), {})",
    "aten._softmax.default": "((T([32, 12, 512, 512], f16), -1, False), {})",
    "aten.sum.dim_IntList": "((T([65536, 3072], f16), [0], True), {})",
    "aten.native_batch_norm_backward.default": "((T([64, 256, 56, 56], f16), T([64, 256, 56, 56], f16), T([256], f16), "
    "T([256], f16), T([256], f16), T([256], f32), T([256], f32), True, 1e-05, [True, True, True]), {})",
}


def measure(op: str) -> None:
    from faults import run_eager

    from difftest.inputs import draw, prepare
    from difftest.oracle.judge import judge
    from difftest.oracle.reference import reference
    from difftest.program import parse_row

    def peak_after(budget: int | None) -> tuple[int, int, str]:
        prepared = prepare(parse_row(op, ROWS[op]), "cpu", budget=budget)
        inputs = draw(prepared.program)
        seen = run_eager(prepared.program, inputs)
        verdict = judge(seen, reference(prepared.program, inputs)).verdict
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, prepared.nbytes, verdict

    libraries, _, _ = peak_after(2**10)
    peak, own, verdict = peak_after(None)
    print(f"| `{op}` | {own / 2**20:,.0f} MiB | {(peak - libraries) / own:.1f} | {verdict} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        print("| Op | Its tensors | Peak, as a multiple | Eager |\n|---|--:|--:|---|", flush=True)
        for name in ROWS:
            subprocess.run([sys.executable, __file__, name], check=True)
