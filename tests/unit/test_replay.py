"""What is sampled from the buffers, when real workers have filled them."""

import cenra_sac
from cenra_envs import Step, load_suite

import pytest
import torch
from helpers import make_args
from torch import tensor


def test_next_action_at_a_truncation_is_the_policys_at_the_last_observation():
    class Echo:
        def act(self, obs):
            return obs[..., :2]

    args = make_args(cenra_sac, env_id="toys:Clocks", num_envs=1)
    suite, no, yes = load_suite(args.env_id), torch.zeros(2, 1), torch.ones(2, 1)
    replay = cenra_sac.ReplayBuffer(suite, args, torch.device("cpu"))
    for episode in (7, 8):  # each is truncated after one decision
        step = Step(tensor([episode, 1.0, 3]).expand(2, 1, 3), no, no, no, yes, yes, no)
        replay.add(torch.zeros(2, 1, 5), torch.zeros(2, 1, 2), step, suite, Echo())
    assert replay.ring.next_action[:2, 0, 0].tolist() == [[7, 1], [8, 1]]


def test_novelty_by_hand():
    suite = load_suite("ml10-sparse")
    args = make_args(cenra_sac, env_id="ml10-sparse", num_envs=3, reward_scale=2)
    replay, agents = cenra_sac.ReplayBuffer(suite, args, torch.device("cpu")), cenra_sac.PolicyAgents(suite, args)
    obs = suite.blank_obs(3)
    obs[2, 1:, 3] = 1  # in task 2, two environments have the gripper open: the same place, another grasp cell
    replay.add(suite.features(obs), suite.blank_action(3), Step(obs, *torch.ones(6, 10, 3)), suite, agents)
    novelty = replay.get_policy_reward(torch.arange(30).view(10, 3), torch.ones(10, 3)) - 2
    assert novelty[1].tolist() == pytest.approx([1.3 / 2] * 3)
    assert novelty[2].tolist() == pytest.approx([0.5 + 0.3 / 2**0.5] + [0.5 + 0.3 / 3**0.5] * 2)


def fill_three_episodes(cells):
    """Three parallel episodes of three steps, of which the first succeeds. A state achieves (environment, time)."""
    args = make_args(cenra_sac, env_id="toys:Clocks", num_envs=3)
    suite = load_suite(args.env_id)
    replay, episodes = cenra_sac.ReplayBuffer(suite, args, torch.device("cpu")), cenra_sac.EpisodeIndex(suite, args)
    agents, no = cenra_sac.PolicyAgents(suite, args), torch.zeros(2, 3)
    for time in range(3):
        obs = torch.stack([torch.arange(3.0), torch.full([3], time), torch.zeros(3)], -1).expand(2, 3, 3)
        suite.cells = lambda _, time=time: tensor(cells[time])[:, None].expand(2, 3, 4) + torch.arange(0, 40, 10)
        step = Step(obs, no, no, no, no, no + (time == 0), no + tensor([time == 2, 0, 0]))
        replay.add(suite.features(obs), suite.blank_action(3), step, suite, agents)
        episodes.add(step, replay)
    return replay, episodes


def test_successful_episodes_are_oversampled():
    replay, episodes = fill_three_episodes([[0] * 3] * 3)
    index, from_success = episodes.sample_indices(torch.ones(1, 50_000, dtype=torch.int64), replay, 0.2)
    env = replay.flat.obs[index[0], 0].long()  # one success gets a third of the share
    torch.testing.assert_close(env.bincount() / 50_000, tensor([17, 14, 14]) / 45, atol=0.01, rtol=0)
    assert from_success.float().mean() == pytest.approx(0.2 / 3, abs=0.01) and not env[from_success[0]].any()


def test_every_visited_cell_is_an_equally_likely_goal_and_the_transition_precedes_it():
    replay, episodes = fill_three_episodes([[0, 0, 0], [0, 0, 1], [0, 1, 2]])  # visited 6, 2 and 1 times
    samples = [episodes.sample_with_future_goal(torch.ones(1, 1000, dtype=torch.int64), replay) for _ in range(40)]
    index, goal = (torch.cat(parts, 1)[0] for parts in zip(*samples, strict=True))
    shares = (goal[:, 1] * 3 + goal[:, 0]).long().bincount() / 40_000
    torch.testing.assert_close(shares, tensor([1, 1, 1, 1, 1, 3, 1, 3, 6]) / 18, atol=0.015, rtol=0)
    achieved = replay.flat.achieved[index]
    assert (replay.flat.task[index] == 1).all() and torch.equal(achieved[:, 0], goal[:, 0])
    assert (achieved[:, 1] <= goal[:, 1]).all()
    times = achieved[goal[:, 1] == 2, 1].long()
    torch.testing.assert_close(times.bincount() / len(times), torch.full([3], 1 / 3), atol=0.015, rtol=0)


def test_approximate_goals_pay_on_arrival_and_fade_with_success():
    flags = {"env_id": "ml10-sparse", "num_envs": 1, "features": False, "novelty_coef": 0, "gamma": 0.5}
    args = make_args(cenra_sac, **flags, batch_size=4000)
    suite = load_suite(args.env_id, raw=True, tasks=["push", "sweep", "soccer"])
    replay, episodes = cenra_sac.ReplayBuffer(suite, args, torch.device("cpu")), cenra_sac.EpisodeIndex(suite, args)
    agents, no = cenra_sac.PolicyAgents(suite, args), torch.zeros(3, 1)
    obs = suite.blank_obs()
    obs[..., 36] = -1
    for time in range(5):  # the object moves 5 cm in each step
        next_obs = obs + 0.05 * (torch.arange(39) == 4)
        step = Step(next_obs, no, no, no, no, no + (time == 0), no)
        replay.add(obs, suite.blank_action(), step, suite, agents)
        episodes.add(step, replay)
        obs = next_obs
    batch, _ = episodes.sample_policy_batch(replay.tasks, replay, tensor([[0], [0.6], [1]]))
    is_relabelled = batch.obs[..., 36] > 0
    assert is_relabelled.float().mean(1).tolist() == pytest.approx([0.5, 0.2, 0], abs=0.03)
    assert not batch.reward[~is_relabelled].any() and torch.equal(batch.obs[..., 36:], batch.next_obs[..., 36:])
    steps_to_goal = ((batch.obs[..., 36] - batch.obs[..., 4]) / 0.05).round().long()[is_relabelled]
    assert torch.equal(batch.reward[is_relabelled], tensor([torch.nan, 50, 25, 12.5, 0, 0])[steps_to_goal])
    assert torch.equal(batch.discount[is_relabelled], (steps_to_goal > 3) * 0.125)


def test_cells_are_finer_in_height_than_across_the_table():
    suite, obs = load_suite("ml10-sparse", tasks=["push"]), torch.zeros(1, 400, 39)
    distance = torch.linspace(0.001, 0.239, 400)[:, None]
    across, up = (len(suite.cells(obs + distance * (torch.arange(39) == axis))[..., 0].unique()) for axis in (4, 6))
    assert (across, up) == (6, 16)
    extremes = suite.cells(torch.stack([obs[:, 0] - 9, obs[:, 0] + 9], 1))[..., 0]
    assert extremes.min() >= 0 and extremes.max() < 32**3
