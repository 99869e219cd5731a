import pytest

from difftest.backend.search import turning_point


@pytest.mark.parametrize("count", [1, 2, 7, 64])
def test_every_step_is_found_in_few_experiments(count):
    for guilty in range(count):
        tried = []
        found = turning_point(count, lambda steps, tried=tried, guilty=guilty: tried.append(steps) or steps > guilty)
        assert list(found) == [guilty]
        assert len(tried) <= (count - 1).bit_length()


def test_experiments_that_tell_nothing_leave_several_steps():
    assert turning_point(10, lambda steps: None if steps in (4, 5) else steps > 4) == range(3, 6)
    assert turning_point(10, lambda steps: None if steps == 5 else steps > 7) == range(7, 8)
    assert turning_point(3, lambda steps: None) == range(3)
