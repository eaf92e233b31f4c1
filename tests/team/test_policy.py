"""Planning a launch, which needs no GPU."""

import numpy as np
import pytest

from jaxgpuops.team import AUTO, Scratch, TeamPolicy

KIB = 1024


def per_thread(size, level=0):
    return {"own": Scratch((size,), np.int8, level, per="thread")}


@pytest.mark.parametrize(
    ("policy", "device", "largest"),
    [
        (TeamPolicy(1), "H100", 1024),
        (TeamPolicy(1, 3, 8), "H100", 128),
        (TeamPolicy(1, AUTO, AUTO), "H100", 32),
        (TeamPolicy(1, scratch=per_thread(KIB)), "H100", 226),
        (TeamPolicy(1, scratch=per_thread(KIB)), "A100", 162),
        (TeamPolicy(1, scratch={**per_thread(KIB), "one": Scratch((1,), np.int8)}), "L4", 97),
        (TeamPolicy(1, scratch=per_thread(226 * KIB)), "H100", 1),
        (TeamPolicy(1, scratch=per_thread(KIB, level=1)), "H100", 1024),
    ],
)
def test_the_largest_team_launches_and_one_more_does_not(policy, device, largest):
    length = policy.resolved(device).vector_length
    assert policy.team_size_max(device) == largest
    assert TeamPolicy(1, largest, length, policy.scratch).resolved(device).team_size == largest
    assert 1 <= policy.team_size_recommended(device) <= largest
    with pytest.raises(ValueError, match=f"team_size={largest + 1}"):
        TeamPolicy(1, largest + 1, length, policy.scratch).resolved(device)


@pytest.mark.parametrize(
    ("policy", "sizes"),
    [
        (TeamPolicy(9), (256, 1)),
        (TeamPolicy(9, vector_length=4), (64, 4)),
        (TeamPolicy(9, AUTO, AUTO), (8, 32)),
        (TeamPolicy(9, 24, AUTO), (24, 8)),
        (TeamPolicy(9, 1000, AUTO), (1000, 1)),
        # Only one such team fits on an SM, so it should be as large as it can.
        (TeamPolicy(9, scratch={"tile": Scratch((200 * KIB,), np.int8)}), (1024, 1)),
    ],
)
def test_auto_takes_the_recommended_size(policy, sizes):
    resolved = policy.resolved("H100")
    assert (resolved.team_size, resolved.vector_length) == sizes
    assert policy.team_size is not AUTO or policy.team_size_recommended("H100") == sizes[0]


def test_level_one_scratch_is_bounded_by_the_teams_in_flight():
    def workspace(league, size, **how):
        scratch = {"work": Scratch((size,), np.int8, level=1)}
        return TeamPolicy(league, scratch=scratch, **how).resolved("H100").workspace_bytes

    assert workspace(5, 4 * KIB) == 20 * KIB
    assert workspace(10**9, 4 * KIB) == workspace(10**4, 4 * KIB) == 132 * 8 * 4 * KIB
    assert workspace(10**9, 4 * KIB, teams_in_flight=3) == 12 * KIB
    assert workspace(10**9, 2**29) == 2**31


def test_policies_are_values():
    first, second = (
        TeamPolicy(np.int64(4), scratch={"a": Scratch([2], t)}) for t in ("f4", np.float32)
    )
    assert first == second and hash(first) == hash(second)
    assert "team.AUTO" in str(first)
    assert str(first.resolved("H100")) == "4 x 256 threads, 1 KiB shared"


def with_scratch(**scratch):
    return TeamPolicy(1, 128, scratch=scratch).resolved("H100")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TeamPolicy(1, 1025), ValueError, "team_size=1025.*at most 1024"),
        (lambda: TeamPolicy(1, 64, 32), ValueError, "2048 lanes.*1024.*at most 32"),
        (lambda: TeamPolicy(1, 0), ValueError, "team_size=0.*1 or more"),
        (lambda: TeamPolicy(1, 2.0), TypeError, "team_size=2.0 must be an integer"),
        (lambda: TeamPolicy(-1), ValueError, "league_size=-1.*0 or more"),
        (lambda: TeamPolicy(AUTO), TypeError, "league_size=team.AUTO must be an integer"),
        (lambda: TeamPolicy(1, 1, 3), ValueError, "vector_length=3.*power of two up to 32"),
        (lambda: TeamPolicy(1, 1, 64), ValueError, "vector_length=64.*power of two up to 32"),
        (lambda: TeamPolicy(1, 1, 0), ValueError, "vector_length=0"),
        (lambda: TeamPolicy(1, teams_in_flight=0), ValueError, "teams_in_flight=0"),
        (lambda: TeamPolicy(1, scratch={"a": (4,)}), TypeError, "scratch=.*Scratch"),
        (lambda: TeamPolicy(1).team_size_max("V100"), ValueError, "device='V100'.*H100"),
        (lambda: Scratch((4, 0), "f4"), ValueError, "shape=0.*1 or more"),
        (lambda: Scratch((4,), "real"), TypeError, "dtype='real'"),
        (lambda: Scratch((4,), "f4", level=2), ValueError, "level=2.*0 for shared"),
        (lambda: Scratch((4,), "f4", per="lane"), ValueError, "per='lane'.*thread"),
        (
            lambda: with_scratch(a=Scratch((226 * KIB + 1,), "i1")),
            ValueError,
            "232448.*231424.*level=1",
        ),
        (
            lambda: with_scratch(**{f"a{i}": Scratch(1, "i1") for i in range(227)}),
            ValueError,
            "232448",
        ),
        (lambda: with_scratch(a=Scratch((2**30,), "f4", 1)), ValueError, "4294967296.*2147483648"),
        (
            lambda: TeamPolicy(1, scratch=per_thread(227 * KIB)).team_size_max("H100"),
            ValueError,
            "232448.*231424",
        ),
    ],
)
def test_a_policy_that_cannot_launch_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
