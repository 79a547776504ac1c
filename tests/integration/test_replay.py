"""What is sampled from the buffers, when real workers have filled them."""

from contextlib import closing

import cenra_sac
from cenra_envs import VectorEnvs, load_suite
from cenra_envs.episodes import Plan
from cenra_envs.processes import forking

import pytest
import torch
from helpers import each_backbone, make_args, toy


def filled(script, decisions, **flags):
    """Buffers after some decisions in the clock tasks, and the action taken in each (task, episode, t)."""
    args = make_args(script, env_id=toy(script, "Clocks"), num_envs=3, **flags)
    with forking(False):
        suite, taken = load_suite(args.env_id), {}
    replay, episodes = script.ReplayBuffer(suite, args, torch.device("cpu")), script.EpisodeIndex(suite, args)
    agents = script.PolicyAgents(suite, args)
    with closing(VectorEnvs(suite, args.num_envs, 2)) as envs:
        envs.start(Plan(0, args.num_envs, 1, None))
        for _ in range(decisions):
            obs = suite.features(envs.obs)
            action = agents.exploration(agents.act(obs), agents.update_schedules(0, is_learning=False))
            taken |= dict(zip(map(tuple, obs[..., :3].flatten(0, 1).tolist()), action.flatten(0, 1), strict=True))
            envs.send(suite.to_env(action))
            step = envs.receive()
            replay.add(obs, action, step, suite, agents)
            episodes.add(step, replay)
    return suite, replay, episodes, taken


@each_backbone
@pytest.mark.parametrize("decisions", [1, 6, 7, 31], ids=["first", "unwrapped", "full", "wrapped"])
@pytest.mark.parametrize("sampler", ["rows", "episodes", "hindsight"])
def test_no_sampled_transition_spans_a_reset(script, decisions, sampler):
    suite, replay, episodes, taken = filled(script, decisions, buffer_size=21, hindsight=sampler == "hindsight")
    task = torch.randint(2, (1, 10_000))
    agent = script.RewardAgent(1, suite, replay.args)
    batch, exemplary = agent.sample(task, script.Experience(suite, replay, episodes, None))
    batch = replay.get_batch(episodes.sample_indices(task, replay, 0.4)[0]) if sampler == "rows" else batch
    (episode, t, length), after = batch.obs[0, :, :3].T, batch.next_obs[0]
    assert torch.equal(length, 3 + 2.0 * task[0]) and torch.equal(batch.task, task)
    assert torch.equal(after[:, 0], episode) and torch.equal(after[:, 1], t + 1)
    assert torch.equal(batch.reward[0], torch.where(length == 3, t + 1, -2 * (t + 1)))
    assert torch.equal(batch.terminated[0] > 0, (length == 5) & (t == 4)), "only the longer clock terminates"
    assert set(map(tuple, batch.obs[0, :, :3].tolist())) == set(list(taken)[-42:]), "all that is stored, and no more"
    for row in range(200):
        assert torch.equal(batch.action[0, row], taken[tuple(batch.obs[0, row, :3].tolist())])
        if (following := tuple(after[row, :3].tolist())) in taken:
            assert torch.equal(batch.next_action[0, row], taken[following])

    goal = batch.obs[0, :, 3:]
    assert torch.equal(goal, after[:, 3:])
    real, own = goal[:, 0] == -1, (goal[:, 0] == episode) & (goal[:, 1] > t)
    assert real.float().mean() == pytest.approx(0.3 if sampler == "hindsight" else 1, abs=0.04)
    assert sampler != "hindsight" or 0.56 < own.float().mean() < 0.68
    assert torch.equal(batch.is_success[0] > 0, torch.where(real, length == 3, (goal == after[:, :2]).all(-1)))
    if sampler != "rows":  # only the shorter clock succeeds, and another row's goal is seldom the episode's own
        on_the_way = own & (batch.is_success[0] == 0)
        assert not exemplary[0, ~(on_the_way | real & (length == 3))].any()
        assert exemplary[0, real & (length == 3)].mean() > 0.2
        assert not on_the_way.any() or exemplary[0, on_the_way].mean() > 0.85


@pytest.mark.parametrize("decisions", [1, 6, 7, 31])
@pytest.mark.parametrize("n", [1, 3, 9])
def test_n_step_transitions_against_a_loop(decisions, n):
    flags = {"buffer_size": 21, "n_step": n, "gamma": 0.5, "reward_scale": 1, "novelty_coef": 0, "n_step_waits": False}
    _, replay, _, taken = filled(cenra_sac, decisions, **flags)
    batch, steps = replay.get_transitions(replay.sample_indices(torch.randint(2, (1, 200))), None, None, None)
    for row, (episode, t, length) in enumerate(batch.obs[0, :, :3].int().tolist()):
        stored = [k for k in range(n) if (episode, t + k, length) in taken]
        assert batch.reward[0, row] == sum(0.5**k * (t + k + 1) * (1 if length == 3 else -2) for k in stored)
        assert batch.next_obs[0, row, :2].tolist() == [episode, t + len(stored)]
        assert batch.discount[0, row] == (0 if t + len(stored) == 5 else 0.5 ** len(stored))  # a truncation bootstraps
        assert steps[0, row] == sum(0.5**k for k in stored)


def test_longer_targets_can_wait_for_a_tasks_first_success():
    replay = filled(cenra_sac, 6, n_step=3, n_step_waits=True)[1]  # only the shorter clock succeeds
    assert (replay.get_transitions(replay.sample_indices(replay.tasks.repeat(1, 20)), None, None, None)[1] > 1).any(
        1
    ).tolist() == [
        True,
        False,
    ]
