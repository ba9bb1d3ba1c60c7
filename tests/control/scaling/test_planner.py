"""The planner against a simulated deployment."""

from itertools import pairwise

import pytest

from tests.control.scaling.simulation import LOAD_STEP, ROLES, Simulation, least_sizes, planned


def between(moments, start, end):
    return [moment for moment in moments if start < moment.minute <= end]


def directions(moments, role):
    """A sign for each change of a role's size."""
    sizes = pairwise(moment.sizes[role] for moment in moments)
    return "".join("+" if after > before else "-" for before, after in sizes if after != before)


def meets_targets(moment):
    return moment.window.first_token <= 1 and moment.window.token_gap <= 0.1 and not moment.refused


@pytest.mark.parametrize("seed", [0, 1])
def test_a_load_step_to_a_thousand_workers_and_back(seed):
    moments = Simulation(planned(), seed).run(LOAD_STEP)
    (low, _), (high, _), _ = LOAD_STEP
    assert all(map(meets_targets, between(moments, 0, 10) + between(moments, 17, 60)))
    assert not meets_targets(between(moments, 10, 11)[0])
    settled = between(moments, 25, 40)
    assert sum(settled[-1].sizes.values()) == pytest.approx(1000, rel=0.1)
    for role in ROLES:
        assert directions(between(moments, 0, 10), role) == directions(settled, role) == ""
        assert "-+" not in directions(moments, role)
        assert 1 < settled[-1].sizes[role] / least_sizes(high)[role] < 1.5
        assert 1 < moments[-1].sizes[role] / least_sizes(low)[role] < 1.5


def test_only_the_role_that_is_short_grows():
    for short in ROLES:
        config = planned(**{"encode": 20, "prefill": 25, "decode": 50} | {short: 4})
        moments = Simulation(config).run([(40, 15)])
        assert meets_targets(moments[-1])
        assert {role for role in ROLES if moments[-1].sizes[role] > config.roles[role].count} == {
            short
        }
        assert not any(directions(moments, role) for role in set(ROLES) - {short})


def test_sizes_stay_within_their_bounds():
    config = planned(largest=12, encode=2, prefill=3, decode=4)
    moments = Simulation(config, max_requests=4096).run([(100, 15), (0, 15)])
    assert max(moment.sizes["decode"] for moment in moments) == 12
    for role in ROLES:
        sizes = [moment.sizes[role] for moment in moments]
        assert config.roles[role].count < max(sizes) <= 12
        assert min(sizes) == sizes[-1] == config.roles[role].count


def test_slow_downloads_add_no_workers():
    config = planned(encode=12, prefill=14, decode=30)
    moments = Simulation(config, fetch_seconds=5).run([(40, 5)])
    assert all(moment.window.first_token > 5 for moment in moments)
    assert moments[-1].sizes == {role: config.roles[role].count for role in ROLES}


def test_a_load_that_one_worker_only_just_carries_is_not_chased():
    """Here chance decides each window, which is the hardest case for a steady size."""
    assert least_sizes(2)["decode"] == pytest.approx(1)
    moments = Simulation(planned(encode=1, prefill=1, decode=1)).run([(2, 90)])
    assert all(directions(moments, role).count("-+") <= 1 for role in ROLES)
