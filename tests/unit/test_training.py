"""Whole runs of every script."""

import cenra_dqn
import cenra_sac
import relara_baseline
import sac_baseline
from cenra_baselines import dqn_backbone
from cenra_utils.run.settings import get_flags

import pytest
from helpers import (
    DISCRETE,
    SHARING,
    each_preset,
)


@pytest.mark.parametrize("env_id", ["2dmaze", "3dpickup", "toys:GoalDiscrete-v0", "toys:Shown-discreteDiscrete-v0"])
@each_preset
def test_the_discrete_baselines_share_the_backbones_defaults(env_id, preset):
    def flags(script):
        return get_flags(script.Args(env_id=env_id, preset=preset, exp_name="any", num_workers=0)).items()

    assert flags(dqn_backbone) <= flags(cenra_dqn)
    assert all(flags(dqn_backbone) <= flags(script) for script in DISCRETE)


@pytest.mark.parametrize("env_id", ["ml10-sparse", "ml50-dense", "mujococar", "Pendulum-v1", "toys:Goal-v0"])
@each_preset
def test_the_baselines_share_the_backbones_defaults(env_id, preset):
    def flags(script):
        return get_flags(script.Args(env_id=env_id, preset=preset, exp_name="any")).items()

    assert flags(sac_baseline) <= flags(relara_baseline) <= flags(cenra_sac)
    assert all(flags(sac_baseline) <= flags(script) for script in SHARING)
