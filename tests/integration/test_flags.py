"""Defaults, presets, the ways in which flags are typed, and one clear line for each mistake."""

from pathlib import Path

import cenra_dqn
import cenra_sac
from cenra_envs import Stop

import pytest
from helpers import checkpoint, copy_of, train, train_as_typed
from toys import Line


def test_the_paper_preset_makes_as_many_actor_updates_as_critic_updates():
    optimizers = checkpoint(train(cenra_sac, preset="paper", total_timesteps=60))["optimizers"]
    assert [optimizers[f"agents.{name}_optimizer"]["state"][0]["step"] for name in ("actor", "critic")] == [20, 20]


def test_an_edited_default_takes_effect_and_a_run_says_what_overrides_one(capsys, monkeypatch):
    mine = copy_of(cenra_dqn, "mine.py", ("reward_scale: PositiveFloat = 3.0", "reward_scale: PositiveFloat = 7.0"))
    assert mine.Args().reward_scale == 7
    monkeypatch.setattr(Line, "defaults", {"tau": 0.5, "q_lr": 1})
    train(mine, preset="paper")
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "The suite has --q-lr, which this script does not take"
    assert lines[2].startswith("The suite sets") and "--reward-scale 1.0" in lines[2] and "--tau 0.5" in lines[2]
    assert lines[3].startswith("--preset paper sets") and "--tau 1.0" in lines[3] and "--batch-size" not in lines[3]


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        (cenra_sac, {"env_id": "ml11-sparse"}, "'ml11-sparse' is neither a suite .ml10-sparse, "),
        (cenra_sac, {"env_id": ""}, "neither a suite"),
        (cenra_sac, {"env_id": "PandaPush-v3"}, "install that and write panda_gym:PandaPush-v3"),
        (cenra_sac, {"env_id": "nowhere:Task-v0"}, "cannot import 'nowhere'"),
        (cenra_sac, {"env_id": "toys:Nothing-v0"}, "cannot make toys:Nothing-v0"),
        (cenra_sac, {"env_id": "ml10-sparse,Pendulum-v1"}, "cannot be listed"),
        (cenra_sac, {"env_id": "push-v3,Pendulum-v1"}, "cannot be listed"),
        (cenra_sac, {"env_id": "Pendulum-v1,pendulum"}, "twice"),
        (cenra_sac, {"env_id": "ml10-sparse", "tasks": ["push", "push-v3"]}, "the task push is listed twice"),
        (cenra_sac, {"env_id": "mujococar", "tasks": ["push"]}, "has no task 'push'; it has target-1, "),
        (cenra_sac, {"env_id": "Pendulum-v1", "split": "test"}, "no test tasks"),
        (cenra_sac, {"env_id": "Pendulum-v1,toys:Goal-v0"}, "observation spaces differ.*separate runs"),
        (cenra_sac, {"env_id": "toys:Three-v0,toys:ThreeDiscrete-v0"}, "action spaces differ"),
        (cenra_sac, {"env_id": "toys:Unbounded-v0"}, "finite bounds"),
        (cenra_sac, {"env_id": "2dmaze"}, "discrete actions.*use cenra_dqn.py"),
        (cenra_dqn, {"env_id": "mujococar"}, "continuous actions.*use cenra_sac.py"),
        (cenra_dqn, {"env_id": "CartPole-v1", "total_timesteps": 100}, "--total-timesteps must exceed the 512"),
        (
            cenra_sac,
            {"learning_starts": 233},
            "240 ends before the first update, which waits for --learning-starts 233",
        ),
        (cenra_dqn, {"reward_learning_starts": 240}, "waits for --reward-learning-starts 240"),
        (cenra_sac, {"gamma": 1.5}, "--gamma should be less than or equal to 1, not 1.5"),
        (cenra_sac, {"q_lr": "inf"}, "--q-lr should be a finite number"),
        (cenra_sac, {"target_entropy": "nan"}, "--target-entropy"),
        (cenra_sac, {"batch_size": 0}, "--batch-size should be greater than 0"),
        (cenra_sac, {"total_timesteps": 1.5}, "--total-timesteps should be a valid integer.*not 1.5"),
        (cenra_sac, {"episode_steps": "many"}, "--episode-steps"),
        (cenra_sac, {"seed": -1}, "--seed"),
        (cenra_sac, {"cuda": "maybe"}, "maybe"),
        (cenra_sac, {"preset": "best"}, "--preset should be 'default' or 'paper', not 'best'"),
        (cenra_sac, {"reward_objective": "best"}, "--reward-objective should be one of value, paper"),
        (cenra_sac, {"batchsize": 3}, "Unrecognized options: --batchsize"),
        (cenra_sac, {"buffer_size": 10**13, "total_timesteps": 10**13}, "GB is free; lower --buffer-size"),
        (cenra_sac, {"capture_video": True}, "--capture-video cannot render"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(script, flags, words):
    with pytest.raises(Stop, match=words):
        train_as_typed(script, **flags)
    assert not list(Path().iterdir())
