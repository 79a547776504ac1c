"""Minari datasets: written by `evaluate` or a recorder, read by the real package, and stored before training."""

import json
import shutil
from pathlib import Path

import cenra_dqn
import cenra_sac
import relara_baseline
import sac_baseline
from cenra_baselines import picor_sac
from cenra_envs import EpisodeRecorder, Stop
from cenra_utils import evaluate
from cenra_utils.report.experiments import collect

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from helpers import assert_same_run, checkpoint, config, interrupt, mark_slow_except, result, toy, train
from minari.data_collector import EpisodeBuffer


def record(env_id, directory, get_action, episode_count=3, first_seed=0):
    env = EpisodeRecorder(gym.make(env_id))
    for seed in range(first_seed, first_seed + episode_count):
        obs, time, done = env.reset(seed=seed)[0], 0, False
        while not done:
            obs, _, *flags, _ = env.step(get_action(obs, time))
            time, done = time + 1, any(flags)
    env.save(directory)
    return env.episodes


def record_right(discrete=False, directory=None, **options):
    name = "RightDiscrete-v0" if discrete else "Right-v0"
    return record(
        f"toys:{name}", directory or f"data/{name}", lambda *_: 1 if discrete else np.float32([[11]]), **options
    )


def get_buffer(run):
    modules = checkpoint(run)["modules"]
    return cenra_sac.Batch(*modules["replay.storage._extra_state"]), modules


SCRIPTS = [cenra_sac, cenra_dqn, relara_baseline, sac_baseline, picor_sac]


@pytest.mark.parametrize("script", mark_slow_except(SCRIPTS, cenra_sac, cenra_dqn), ids=lambda script: script.__name__)
def test_the_buffer_begins_with_the_episodes_and_a_task_may_have_none(script):
    episodes = record_right(script.PolicyAgents.discrete)
    run = train(script, demonstrations="data", features=False, num_envs=2)
    batch, modules = get_buffer(run)
    length = config(run)["demonstrations"]["length"]
    assert result(run)["steps_per_task"] == 240 and len(batch.obs) == length + 120
    assert modules["replay.oldest_time"][0].tolist() == [length] * 2

    stored = []
    for env, start in enumerate(modules["replay.oldest_time"][1]):
        stored += zip(*(field[start:length, 1, env].flatten().tolist() for field in batch[:4]), strict=True)
    action = 2 if script.PolicyAgents.discrete else 1
    expected = [
        (each.observations[time, 0], action, reward, each.observations[time + 1, 0])
        for each in episodes
        for time, reward in enumerate(each.rewards)
    ]
    assert sorted(stored) == sorted(expected)
    assert (modules["episodes.success"].bool() & (modules["episodes.end"] <= length)).sum((1, 2)).tolist() == [0, 3]
    assert modules["replay.visits"].sum(1).tolist() == [240 * 4] * 2


def test_no_padding_is_sampled(monkeypatch):
    record("toys:Three-v0", "data/three", lambda *_: np.zeros(2, np.float32), episode_count=1)
    lengths, update = [], cenra_sac.PolicyAgents.update
    monkeypatch.setattr(
        cenra_sac.PolicyAgents, "update", lambda *args: lengths.append(args[1].obs[..., 2]) or update(*args)
    )
    Path("data/three").rename("data/THREE-V0")
    train(cenra_sac, env_id="toys:Clocks", demonstrations="data", learning_starts=0, batch_size=64, total_timesteps=64)
    assert (torch.stack(lengths) == torch.tensor([[3], [5]])).all()


def test_the_content_is_the_identity_and_a_run_resumes_without_the_data(monkeypatch):
    record_right()
    whole = train(cenra_sac, demonstrations="data", run_dir="runs/whole")
    interrupt(cenra_sac, 9, monkeypatch, demonstrations="data")
    shutil.move("data", "moved")
    assert_same_run(whole, train(cenra_sac, demonstrations="data"))
    evaluate.main(["run"])
    train(cenra_sac, demonstrations="moved", run_dir="runs/seed-2", seed=2)
    record_right(first_seed=7)
    with pytest.raises(Stop, match="the content of the demonstrations was"):
        train(cenra_sac, demonstrations="data")
    train(cenra_sac, demonstrations="data", run_dir="runs/other")
    experiments = collect([Path("runs")])[0]
    assert sorted(len(each.runs) for each in experiments) == [1, 2]
    assert all("(with demonstrations)" in each.label and "moved" not in each.label for each in experiments)


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (cenra_dqn, {"env_id": toy(cenra_dqn, "Goal"), "action_repeat": 2}),
        pytest.param(cenra_sac, {"env_id": "ml10-sparse", "tasks": ["reach", "push"]}, marks=pytest.mark.slow),
        pytest.param(cenra_dqn, {"env_id": "BabyAI-GoToObj-v0", "total_timesteps": 560}, marks=pytest.mark.slow),
    ],
    ids=["goals", "meta-world", "missions"],
)
def test_evaluate_saves_its_episodes_for_minari_and_for_training(script, flags):
    source = train(script, **flags, run_dir="source", eval_episodes=1)
    evaluate.main([str(source), "--save-datasets", "data", "--eval-episodes", "11", "--out", "scores"])
    scores = json.loads(Path("scores/scores.json").read_text())["tasks"]
    for task, score in scores.items():
        dataset = minari.MinariDataset(Path("data", task.rpartition(":")[2], "data"))
        assert len(dataset) == 11 and np.mean([x.rewards.sum() for x in dataset]) == pytest.approx(score["return"])
    assert config(train(script, **flags, demonstrations="data", eval_episodes=1))["demonstrations"]["length"] > 0
    with pytest.raises(Stop, match="would overwrite"):
        evaluate.main([str(source), "--save-datasets", "data"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minaris_own_dataset_is_converted_to_an_action_repeat(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("data").resolve()))
    observations = np.float32([[7, time, 5] for time in range(6)])
    actions = np.float32([[0.5, 0], [0.5, 0], [-1, 1], [-1, 1], [0, 0]])
    episode = EpisodeBuffer(0, None, None, observations, actions, [1, 2, 4, 8, 16], [False] * 4 + [True], [False] * 5)
    spaces = {name: getattr(gym.make("Five-v0"), name) for name in ("observation_space", "action_space")}
    minari.create_dataset_from_buffers("Five-v0", [episode], data_format="arrow", **spaces)
    flags = {"env_id": "toys:Five-v0", "demonstrations": "data", "features": False, "num_envs": 1}
    batch, _ = get_buffer(train(sac_baseline, **flags, action_repeat=2, total_timesteps=600))
    assert batch.reward[:3].flatten().tolist() == [3, 12, 16] and batch.terminated[:3].flatten().tolist() == [0, 0, 1]
    assert (
        batch.next_obs[:3, 0, 0, 1].tolist() == [2, 4, 5] and batch.action[:3, 0, 0].tolist() == actions[::2].tolist()
    )
    with pytest.raises(Stop, match="change more often than every 3 steps"):
        train(sac_baseline, **flags, action_repeat=3, total_timesteps=600, run_dir="other")


def test_data_that_does_not_fit_is_refused_with_the_cause():
    record("toys:Three-v0", "observations/Right-v0", lambda *_: np.zeros(2, np.float32))
    record_right(discrete=True, directory="actions/Right-v0")
    record_right(directory="misspelled/Rihgt-v0")
    record_right(directory="held-out/FarRight-v0")
    record_right(directory="no-spaces/Right-v0")
    Path("no-spaces/Right-v0/data/metadata.json").write_text('{"env_spec": "{}"}')
    Path("empty/Right-v0").mkdir(parents=True)
    for directory, words in {
        "observations": "has observations in",
        "actions": "has actions in",
        "misspelled": "name each after its task: Left-v0, Right-v0",
        "held-out": "has no dataset for any of",
        "no-spaces": "does not store its spaces",
        "empty": "cannot read the Minari dataset",
        "absent": "there is no directory",
    }.items():
        with pytest.raises(Stop, match=words):
            train(cenra_sac, demonstrations=directory)
    assert not Path("run").exists()


def test_dense_rewards_do_not_enter_a_sparse_task():
    record("cenra/reach-dense-v0", "data/reach", lambda *_: np.zeros(4, np.float32), episode_count=1)
    with pytest.raises(Stop, match="are not those of reach"):
        train(cenra_sac, env_id="ml10-sparse", tasks=["reach"], demonstrations="data")
