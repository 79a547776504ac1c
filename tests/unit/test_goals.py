"""Goal environments: what comes from the dictionary's keys and `compute_reward`."""

import cenra_sac
from cenra_envs import load_suite

import pytest
import torch
from helpers import make_args
from hypothesis import given
from hypothesis import strategies as st


@pytest.mark.parametrize("raw", [False, True])
def test_features_under_another_goal_are_those_of_an_observation_with_that_goal(raw):
    suite = load_suite("toys:Goal-v0", raw=raw)

    @given(st.lists(st.integers(0, 1), min_size=16, max_size=16))
    def check(bits):
        obs, goal = torch.tensor([[bits[:12]]]).float(), torch.tensor([[bits[12:]]]).float()
        other = torch.cat([obs[..., :8], goal], -1)
        torch.testing.assert_close(suite.with_goal(suite.features(obs), goal), suite.features(other))

    check()


def test_a_goal_environment_has_defaults_of_its_own():
    assert make_args(cenra_sac, env_id="toys:Goal-v0").gamma == cenra_sac.Args.suites["goals"]["gamma"]
    assert make_args(cenra_sac).gamma == cenra_sac.Args.suites["outside"]["gamma"]


def test_positions_far_from_any_goal_share_one_cell_of_the_first_grid():
    suite, obs = load_suite("toys:Goal-v0"), torch.zeros(1, 4, 12)
    obs[0, :, 4] = torch.tensor([0, 1, 6, -9])  # the achieved goal's first entry, which goals have as 0 or 1
    cells = suite.cells(obs)[0]
    assert len(cells[:3, 0].unique()) == 3 and cells[2, 0] == cells[3, 0] and (cells[2, 1:] != cells[3, 1:]).any()
