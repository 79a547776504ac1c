"""Environments shaped like those that users bring."""

import cenra_sac
from cenra_envs import Suite, load_suite

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from metaworld import env_dict


def test_bounds_that_are_used_cost_no_steps():
    assert load_suite("Pendulum-v1").steps_spent == 0


def suite_with(action_space):
    return type("Own", (Suite,), {"action_space": action_space, "train_tasks": ("one",)})()


def test_each_integer_action_has_an_equal_share():
    actions = suite_with(spaces.Box(-1, 1, (1,), np.int64)).to_env(torch.linspace(-1, 1, 300).view(1, -1, 1))
    assert (actions.flatten().long() + 1).bincount().tolist() == [100, 100, 100]


@given(st.floats(-1e3, 1e3), st.floats(1e-2, 1e3))
def test_float64_bounds_are_never_overshot(low, width):
    space = spaces.Box(low, low + width, (1,), np.float64)
    ends = suite_with(space).to_env(torch.tensor([[[-1.0], [1.0]]]))[0].double().numpy()
    assert all(map(space.contains, ends)) and ends.flatten() == pytest.approx([low, low + width], abs=1e-3)


def test_any_meta_world_tasks_get_the_whole_suite():
    for name, official in ("mt10-sparse", env_dict.MT10_V3), ("mt50-dense", env_dict.MT50_V3):
        assert {f"{task}-v3" for task in load_suite(name).tasks} == official.keys()
    for flags in ({"env_id": "cenra/push-sparse-v0,Box-Close-v3"}, {"tasks": ["push-v3", "box-close"]}):
        args = cenra_sac.Args(**flags)
        suite = load_suite(args.env_id, tasks=args.tasks)
        assert (suite.tasks, suite.feature_shape, args.reward_scale) == (("push", "box-close"), (40,), 50)
    assert cenra_sac.Args(env_id="cenra/push-dense-v0").reward_scale == 0.1
