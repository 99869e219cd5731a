"""What a capture holds."""

import shutil
import threading
from dataclasses import replace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from difftest.api import UsageError, capture
from difftest.aten import execute
from difftest.inputs import NotRunnable, draw, prepare, validate
from difftest.sources import load


def cases(folder):
    traces = load([str(folder)])
    assert traces.problems == []
    return traces.cases


def names(case):
    return [call.op.split(".")[1] for call in case.program.calls]


def replay(case, seed=0):
    program = prepare(case.program, "cpu").program
    values = execute(program, draw(program, seed), "cpu")
    return [values[name] for name in program.outputs]


def test_rows_and_chains_are_counted_in_every_thread(tmp_path):
    x = torch.randn(4, 3, requires_grad=True)
    with capture(tmp_path, "my, net") as seen:
        for _ in range(3):
            x.tanh().sum().backward()
        thread = threading.Thread(target=x.cos)
        thread.start()
        thread.join()
    x.sin()
    counts = {tuple(names(case)): case.models for case in cases(tmp_path)}
    assert counts["tanh_backward",] == counts["tanh", "sum"] == {"my, net": 3}
    assert counts["cos",] == {"my, net": 1}
    assert ("sin",) not in counts
    assert seen.rows + seen.chains == len(cases(tmp_path))


def test_a_write_through_a_view_is_kept_or_cuts_the_chain(tmp_path):
    x = torch.randn(4, 6)
    with capture(tmp_path, values_mb=1):
        y = x.exp()
        y[1].mul_(2)
        total = y.sum()
    ending = [case for case in cases(tmp_path) if names(case)[-1] == "sum"]
    assert sorted(map(names, ending)) == [["exp", "select", "mul_", "sum"], ["select", "mul_", "sum"], ["sum"]]
    assert all(any(torch.equal(output, total) for output in replay(case)) for case in ending)


def test_computed_indices_stay_valid_and_data_dependent_calls_end_chains(tmp_path):
    table, ids, mask = torch.randn(5, 3), torch.tensor([100, 104, 102]), torch.tensor([True, False, True])
    with capture(tmp_path, chains=1000):
        found = torch.nn.functional.embedding(ids - 100, table)
        (found > 0).nonzero().neg()
        found[mask] = torch.ones(2, 3)
        found[0, 0].item()
    kept = cases(tmp_path)
    (lookup,) = [case for case in kept if names(case) == ["sub", "embedding"]]
    assert [spec.values for _, spec in lookup.program.inputs] == [(100, 104, 102), None]
    assert not any("nonzero" in names(case)[:-1] for case in kept)
    assert all(replay(case, seed) for case in kept for seed in range(3))


def test_no_tensor_is_kept_alive(tmp_path):
    with capture(tmp_path, values_mb=1):
        x = torch.arange(6).neg()
        memory = StorageWeakRef(x.untyped_storage())
        x.view(2, 3).sum()
        del x
        assert memory.expired()


def test_lost_calls_are_reported_with_their_reasons(tmp_path):
    x = torch.ones(2, 2)
    with pytest.warns(UserWarning, match="incomplete"), capture(tmp_path) as seen:
        x.to(torch.float8_e5m2fnuz)
        x.neg()
        with pytest.raises(IndexError):
            x.sum(5)
        with pytest.raises(UsageError, match="already running"), capture(tmp_path, "inner"):
            x.abs()
    assert seen.lost == {
        ("aten._to_copy.default", "it takes torch.float8_e5m2fnuz"): 1,
        ("aten.sum.dim_IntList", "it raised an exception"): 1,
    }
    assert "float8_e5m2fnuz" in (tmp_path / "model.rows.csv").read_text()
    assert list(map(names, cases(tmp_path))) == [["neg"]]


def test_an_operator_defined_during_the_capture_is_counted(tmp_path):
    library = torch.library.Library("capture_test", "DEF")
    with pytest.warns(UserWarning, match="incomplete"), capture(tmp_path) as seen:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        assert torch.ops.capture_test.twice(torch.ones(1)).tolist() == [2]
    assert seen.lost == {("capture_test.twice.default", "it is not an ATen operator"): 1}


def test_values_stay_under_their_cap(tmp_path):
    with capture(tmp_path, values_mb=1, chains=0) as seen:
        for size in range(30_000, 30_020):
            torch.randn(size).neg()
    assert seen.with_values == 8
    assert (tmp_path / "model.safetensors").stat().st_size < 2**20


@pytest.fixture
def stored(tmp_path):
    x = torch.tensor([[1.5, -0.0], [3, 4]], dtype=torch.bfloat16).t()
    with capture(tmp_path / "a", values_mb=1):
        x.neg()
    return tmp_path / "a", x


def test_values_move_with_their_folder(stored, tmp_path):
    folder, x = stored
    (before,) = cases(folder)
    (after,) = cases(shutil.move(folder, tmp_path / "b"))
    assert after.id == before.id
    assert torch.equal(replay(after)[0].view(torch.int16), x.neg().view(torch.int16))
    ((name, spec),) = after.program.inputs
    assert torch.equal(draw(replace(after.program, inputs=((name, replace(spec, dtype="f32")),)))[0], x.float())
    with pytest.raises(NotRunnable, match="missing"):
        prepare(before.program, "cpu")


@pytest.mark.parametrize("fault", ["missing", "changed", "damaged", "leaves", "cannot name", "format 2"])
def test_bad_files_are_named(stored, tmp_path, fault):
    folder, _ = stored
    values, rows = folder / "model.safetensors", folder / "model.rows.csv"
    content, elsewhere = values.read_bytes(), shutil.move(values, tmp_path / "elsewhere")
    if fault == "leaves":
        values.symlink_to(elsewhere)
    elif fault == "cannot name":
        rows.write_text(rows.read_text().replace("data=", f"file='{elsewhere}', data="))
    elif fault == "format 2":
        rows.write_text(rows.read_text().replace("format 1", fault))
    elif fault != "missing":
        values.write_bytes(content[:-1] + b"!" if fault == "changed" else content[:20])
    traces = load([str(folder)])
    assert traces.cases == []
    assert [fault in problem.cause.replace(str(tmp_path), "") for problem in traces.problems] == [True]


def test_calls_with_a_generator_can_be_replayed(tmp_path):
    g, x = torch.Generator(), torch.full([5], 0.5)
    with capture(tmp_path) as seen:
        torch.randint(9, [5], generator=g)
        torch.randperm(5, generator=g)
        torch.randn(5, generator=g)
        torch.bernoulli(x, generator=g)
    found = {case.op: case for case in cases(tmp_path)}
    assert seen.lost == {} and len(found) == 4
    assert "'generator': None" in found["aten.randint.generator"].args
    assert "generator" not in found["aten.bernoulli.default"].args
    for case in found.values():
        validate(case.program)
        assert replay(case)[0].shape == (5,)


def test_a_call_that_run_would_refuse_is_counted_and_not_written(tmp_path, monkeypatch):
    x = torch.ones(3)
    monkeypatch.setattr("difftest.capture.recorder._without_generator", lambda op, args, kwargs: (args, {}))
    with pytest.warns(UserWarning, match="lacks its argument 'generator'"), capture(tmp_path):
        torch.randint(9, [5], generator=torch.Generator())
        x.neg()
    assert list(map(names, cases(tmp_path))) == [["neg"]]


def test_a_name_that_the_reader_would_refuse_is_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match="257 characters; the limit is 256"):
        capture(tmp_path, "m" * 257)


def test_8_bit_floats_and_unsigned_integers_are_captured_with_their_values(tmp_path):
    x, w, scale = torch.randn(4, 16), torch.randn(16, 16).to(torch.float8_e4m3fn).t(), torch.tensor(0.5)
    seeds = torch.tensor([2**64 - 1, 2**53 + 1], dtype=torch.uint64)
    with capture(tmp_path, values_mb=1) as seen:
        product = torch._scaled_mm(x.to(torch.float8_e4m3fn), w, scale, scale, out_dtype=torch.float32)
        squares = seeds * seeds
    found = {" ".join(names(case)): case for case in cases(tmp_path)}
    assert not seen.lost and (tmp_path / "model.chains.prog").read_text().startswith("Format: 3\n")
    assert torch.equal(replay(found["_to_copy _scaled_mm"])[-1], product)
    assert replay(found["mul"])[0].tolist() == squares.tolist()
