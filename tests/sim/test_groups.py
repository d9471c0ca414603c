from tilewright.sim.groups import MOST_IN_FLIGHT, CommitGroups
from tilewright.sim.lanes import geometry_of


def test_operations_that_are_never_waited_for_do_not_pile_up():
    groups, lanes, ended = CommitGroups(), geometry_of(64, 32).lanes(5), []
    for number in range(MOST_IN_FLIGHT + 2):
        groups.issue(lanes, lambda bits, number=number: ended.append((number, bits)))
    assert ended == [(0, 5), (1, 5)]
    groups.wait(lanes, -1)
    assert ended == [(number, 5) for number in range(MOST_IN_FLIGHT + 2)]
