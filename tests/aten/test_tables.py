import importlib
import pkgutil

import pytest
import torch

import difftest
from difftest.aten import functional, resolve, traits
from difftest.aten.tables import Table, Trait

aten = torch.ops.aten


@pytest.mark.parametrize("build", [Trait, lambda keys: Table({keys: 1}), lambda keys: Table()(keys)(1)])
@pytest.mark.parametrize("key", ["sigmod", "max.dims", "add_", "aten.add", "sigmod*", "sigmod@2.11"])
def test_a_key_that_names_no_operator_is_refused(build, key):
    with pytest.raises(ValueError, match="names no operator"):
        build(f"tanh {key}")


def test_the_refusal_suggests_a_key():
    with pytest.raises(ValueError, match="did you mean sigmoid"):
        Trait("sigmod")


def test_a_key_of_a_later_release_is_skipped():
    assert list(Trait("not_yet@99.1")) == []
    assert Table({"not_yet@99.1 tanh@2.11": 1}).rules == {"tanh": 1}


def test_an_overload_comes_before_its_base_name():
    table = Table({"add": "any", "add.Scalar": "scalar"})
    assert [table.get(op) for op in (aten.add_.Tensor, "aten.add.Scalar", aten.sub.Tensor)] == ["any", "scalar", None]


def test_a_trait_takes_overloads_and_their_names():
    trait = Trait("add max.dim special_* copy_.*", but="special_entr")
    for op in (aten.add_.Scalar, aten.max.dim, aten.special_i1.default, aten.copy_.default):
        assert op in trait and str(op) in trait
    for op in (aten.max.default, aten.special_entr.default, aten.copy.default):
        assert op not in trait and str(op) not in trait
    assert list(Trait(trait.keys)) == list(trait)


@pytest.mark.parametrize("package", ["aten", "sources", "inputs", "capture", "oracle", "fuzz", "triage"])
def test_every_table_and_trait_loads(package):
    for module in pkgutil.walk_packages([f"{difftest.__path__[0]}/{package}"], f"difftest.{package}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)


def test_predicates():
    assert traits.is_view("aten._unsafe_view.default") and traits.is_view(aten.t.default)
    assert not traits.is_view(aten.clone.default)
    assert traits.is_in_place(aten.add_.Tensor) and not traits.is_in_place(aten.add.out)
    assert traits.forward_name(aten.gelu_backward.default) == "gelu"
    assert traits.forward_name(aten._softmax_backward_data.default) is None


@pytest.mark.parametrize(
    ("op", "pure"),
    [
        ("add_.Scalar", "add.Scalar"),
        ("add.out", "add.Tensor"),
        ("__iand__.Tensor", "__and__.Tensor"),
        ("normal_.default", "normal_functional.default"),
    ],
)
def test_functional_forms(op, pure):
    assert functional(resolve(f"aten.{op}")) is resolve(f"aten.{pure}")
