from types import SimpleNamespace

from difftest.fuzz.campaign import Campaign
from difftest.fuzz.planning import Wishes
from difftest.fuzz.steering import Steering
from difftest.program import parse_program
from difftest.results.outcomes import InternalFault

PROGRAM = parse_program("x = T([2], f32)\nr = aten.neg.default(x)\nreturn r")


def test_a_fault_in_making_a_program_is_told_once_and_costs_only_that_program(tmp_path):
    faults, warnings = ["Traceback: no such size"] * 2, []

    def call(*_):
        if faults:
            raise InternalFault(faults.pop())
        return [PROGRAM]

    wishes = Wishes(0, [PROGRAM], (), False)
    campaign = Campaign(wishes, Steering(), SimpleNamespace(call=call), tmp_path / "scratch", 1, warnings.append)
    assert campaign.next(lambda case: None)[1] == PROGRAM
    assert ["no such size" in warning for warning in warnings] == [True]
