"""Goal environments: what comes from the dictionary's keys and `compute_reward`."""

import cenra_dqn
import cenra_sac
from cenra_envs import Stop

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import checkpoint, config, default_sizes, each_script, get_backbone, make_args, result, toy, train
from toys import Goal


@pytest.fixture
def register(monkeypatch):
    def add(entry_point=Goal, name="Own-v0", steps=6, **options):
        spec = gym.envs.registration.EnvSpec(name, lambda: entry_point(**options), max_episode_steps=steps)
        monkeypatch.setitem(gym.registry, name, spec)
        return name

    return add


def filled(script, monkeypatch, **flags):
    """The suite, buffers and episodes that a small run ends with."""
    seen, sample_policy_batch = [], script.EpisodeIndex.sample_policy_batch

    def note(episodes, task, replay, success):
        seen.append((replay.with_goal.__self__, replay, episodes))
        return sample_policy_batch(episodes, task, replay, success)

    monkeypatch.setattr(script.EpisodeIndex, "sample_policy_batch", note)
    train(script, **flags)
    return seen[-1]


@pytest.mark.parametrize(("rows", "terminate"), [(True, True), (False, False)])
def test_relabelled_rows_are_what_the_environment_would_have_given(register, monkeypatch, rows, terminate):
    env_id = register(discrete=True, rows=rows, terminate=terminate, fee=0.25)
    flags = {"env_id": env_id, "features": False, "novelty_coef": 0, "n_step": 1, "batch_size": 200, "gamma": 0.5}
    _, replay, episodes = filled(cenra_dqn, monkeypatch, **flags)
    batch, steps = episodes.sample_policy_batch(replay.tasks, replay, torch.zeros(1, 1))
    env = Goal(discrete=True, terminate=terminate, fee=0.25)
    for obs, action, reward, discount, next_obs in zip(*(field[0] for field in batch[:5]), strict=True):
        env.state, env.goal = obs[:4].numpy().astype(int), obs[8:].numpy().astype(int)  # the goal comes last
        seen, paid, ended, *_ = env.step(action.item())
        assert (reward, discount) == (paid, 0 if ended else 0.5)
        assert next_obs.tolist() == [*seen["observation"], *seen["achieved_goal"], *env.goal]
    assert (steps == 1).all() and {*batch.reward[0, 40:].tolist()} == {-0.25, -1.25}


def test_a_relabelled_path_against_a_plain_loop(register, monkeypatch):
    flags = {"env_id": register(discrete=True), "features": False, "novelty_coef": 0, "gamma": 0.5, "num_envs": 1}
    flags |= {"n_step": 3}
    _, replay, _ = filled(cenra_dqn, monkeypatch, **flags)
    rows, goal = replay.flat, torch.tensor([1.0, 0, 1, 0])
    batch, _ = replay.get_transitions(torch.arange(200)[None], None, goal.expand(1, 200, 4), torch.ones(1, 200) > 0)
    for start in range(200):
        reward, discount = 0, 1
        for row in range(start, start + 3):
            hit = torch.equal(rows.achieved[row], goal)
            reward, discount = reward + discount * (hit - 1), discount * 0.5 * (not hit)
            if hit or rows.is_first[row + 1]:
                break
        assert (batch.reward[0, start], batch.discount[0, start]) == (reward, discount)
        assert batch.next_obs[0, start].tolist() == [*rows.next_obs[row, :8], *goal]
    assert {*batch.discount[0].tolist()} == {0, 0.125, 0.25, 0.5}


class Counter(Goal):
    """Each step sets the next switch, whatever the action, so the repeats of an action achieve different goals."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:] = 0
        self.goal[:] = np.arange(4) <= self.np_random.integers(4)
        return self.observe(), {}

    def step(self, action):
        return super().step(min(self.state.sum(), 3))


@pytest.mark.parametrize("terminate", [False, True])
@pytest.mark.parametrize("action_repeat", [1, 2, 3])
def test_a_relabelled_reward_sums_every_repeat_of_the_action(register, monkeypatch, action_repeat, terminate):
    env_id = register(Counter, steps=4, discrete=True, terminate=terminate, fee=0.25)
    flags = {"env_id": env_id, "features": False, "novelty_coef": 0, "n_step": 1, "gamma": 0.5, "num_envs": 1}
    _, replay, _ = filled(cenra_dqn, monkeypatch, **flags, action_repeat=action_repeat)
    for goal in ([1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 1]):
        batch, _ = replay.get_transitions(
            torch.arange(70)[None], None, torch.tensor(goal).float().expand(1, 70, 4), torch.ones(1, 70) > 0
        )
        for index in range(70):
            first, last = (int(obs[index, :4].sum()) for obs in (replay.flat.obs, replay.flat.next_obs))
            expected_reward, expected_discount = 0, 0.5
            for count in range(first + 1, last + 1):
                is_success = goal == [1] * count + [0] * (4 - count)
                expected_reward += is_success - 1 - 0.25
                if is_success and terminate:
                    expected_discount = 0
                    break
            assert batch.reward[0, index] == pytest.approx(expected_reward)
            assert batch.discount[0, index] == expected_discount


def test_each_task_is_relabelled_by_its_own_reward(register, monkeypatch):
    class Dense(Goal):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return -3.0 * (achieved_goal != desired_goal).sum(-1)

    env_id = f"{register(discrete=True)},{register(Dense, 'Dense-v0', discrete=True)}"
    suite, *_ = filled(cenra_dqn, monkeypatch, env_id=env_id)
    goals = torch.tensor([[0.0, 0, 0, 0], [1, 1, 0, 0]]).expand(2, -1, -1)
    reward, hit = suite.goal_reward(torch.zeros(2, 2, 4), goals, torch.tensor([[0, 0], [1, 1]]))
    assert reward.tolist() == [[0, -1], [0, -6]] and hit.tolist() == [[True, False]] * 2


@pytest.mark.slow
def test_hindsight_solves_what_chance_never_would(register):
    flags = {"env_id": register(discrete=True, size=14, steps=14), "total_timesteps": 7_000, "eval_episodes": 20}
    flags |= default_sizes() | {"reward_agent": "none", "learning_starts": 400, "updates_per_step": 2}
    assert result(train(cenra_dqn, **flags))["mean_success"] >= 0.9


@each_script
def test_every_script_relabels(script, monkeypatch):
    buffer_class = get_backbone(script).ReplayBuffer
    calls, original = [], buffer_class.get_transitions
    monkeypatch.setattr(buffer_class, "get_transitions", lambda *args: calls.append(args[3]) or original(*args))
    train(script, env_id=toy(script, "Goal"), total_timesteps=64)
    assert calls and all(goal is not None for goal in calls)


@pytest.mark.parametrize(("limit", "gamma"), [(None, 0.95), (200, 0.95), (201, 0.98)])
def test_only_long_episodes_lengthen_the_horizon_to_a_goal(limit, gamma, register):
    assert make_args(cenra_sac, env_id=register(name=f"Far{limit}-v0", steps=limit)).gamma == gamma


def test_a_reward_that_needs_the_info_is_refused_with_a_way_on(register):
    class Needy(Goal):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return info["distance"]

        def step(self, action):
            return self.observe(), -1.0, False, False, {}

    with pytest.raises(Stop, match=r"needs more than the two goals.*--no-goal-keys"):
        train(cenra_sac, env_id=register(Needy))
    assert not config(train(cenra_sac, env_id="Own-v0", goal_keys=False))["flags"]["goal_keys"]


def test_an_agent_that_knew_nothing_of_goals_is_read_as_it_was_trained():
    source = train(cenra_sac, env_id="toys:Goal-v0", goal_keys=False, run_dir="source")
    run = train(cenra_sac, env_id="toys:Goal-v0", reward_agent_file=source)
    assert checkpoint(run)["modules"]["agents.actors.net.layers.0.weight"].shape[1] == 12
