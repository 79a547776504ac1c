"""policy.pt2 and reward.pt2, as people use them without the scripts."""

import cenra_dqn
import cenra_sac
import relara_baseline
from cenra_envs import KnowledgeReward, Stop, load_suite
from cenra_utils.evaluate import load_policy

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import make_args, toy, train

pytestmark = pytest.mark.whole


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (cenra_sac, {"env_id": "ml10-sparse", "tasks": ["reach", "push"]}),
        (relara_baseline, {"env_id": "toys:Line", "guide_weight": 1}),
        (cenra_dqn, {"env_id": "toys:LineDiscrete"}),
        (cenra_dqn, {"env_id": "toys:Shown-imageDiscrete-v0", "guide_weight": 1}),
    ],
    ids=["meta-world", "relara", "discrete", "images"],
)
def test_the_exported_reward_is_the_agents(script, flags):
    run, args = train(script, **flags, eval_episodes=1), make_args(script, **flags)
    suite = load_suite(args.env_id, tasks=args.tasks)
    agent = script.ValueRewardAgent(len(suite.tasks) if script is relara_baseline else 1, suite, args).eval()
    agent.load_state_dict(torch.load(run / "reward_agent.pt")["state"])
    reward = torch.export.load(run / "reward.pt2").module()
    for n in (1, 7):
        obs = torch.rand(n, *suite.observation_space.shape) * (200 if "image" in args.env_id else 0.5)
        obs, tasks = obs.expand(len(suite.tasks), *obs.shape), len(suite.tasks)
        action = torch.randint(2, (n,)) if suite.discrete else torch.rand(n, suite.action_size) * 2 - 1
        action = action.expand(tasks, *action.shape)
        expected = agent(suite.features(obs.contiguous()), action)
        torch.testing.assert_close(reward(obs[0], suite.to_env(action)[0]), expected.detach(), atol=1e-5, rtol=0)
    assert expected.std() > 0


def test_the_wrapper_adds_the_reward_of_the_right_task():
    run = train(cenra_sac, env_id="ml10-sparse", tasks=["reach", "push"], eval_episodes=1)
    reward, action = torch.export.load(run / "reward.pt2").module(), np.float32([0.5, -1, 0, 1])
    for task, row in ("reach-wall", 0), ("shelf-place", 1):
        env = KnowledgeReward(gym.make(f"cenra/{task}-sparse-v0"), run)
        obs = env.reset(seed=0)[0]
        for _ in range(2):
            expected = reward(torch.tensor(obs)[None], torch.tensor(action)[None])[:, 0]
            obs, total, _, _, info = env.step(action)
            assert info["knowledge_reward"] == expected[row] != expected[1 - row]
            assert total == pytest.approx(info["env_reward"] + 0.5 / 50 / 4 * info["knowledge_reward"])
    assert env.weight == pytest.approx(0.0025), "the 4 repeats of an action share one knowledge reward"
    with pytest.raises(Stop, match="takes observations of shape"):
        KnowledgeReward(gym.make("Pendulum-v1"), run)


@pytest.mark.slow
def test_stable_baselines3_learns_a_task_from_the_knowledge_reward_alone():
    from stable_baselines3 import DQN

    flags = {"hidden_size": 32, "batch_size": 64, "reward_batch_size": 64, "updates_per_step": 4, "guide_weight": 2}
    run = train(cenra_dqn, env_id=toy(cenra_dqn, "Right"), **flags, total_timesteps=2_400)
    silent = gym.wrappers.TransformReward(gym.make("RightDiscrete-v0"), lambda _: 0.0)
    env = KnowledgeReward(silent, run / "reward.pt2", weight=1)
    env = gym.wrappers.TransformAction(env, lambda action: action - 1, gym.spaces.Discrete(3))
    model = DQN("MlpPolicy", env, learning_rate=3e-3, gamma=0.5, seed=0, device="cpu").learn(1_500)
    obs, done = env.reset(seed=0)[0], False
    while not done:
        obs, _, terminated, truncated, info = env.step(model.predict(obs, deterministic=True)[0])
        done = terminated or truncated
    assert info["success"]


def test_one_tasks_policy_on_a_batch():
    run, obs = train(cenra_sac), torch.rand(5, 1)
    policy = torch.export.load(run / "policy.pt2").module()
    expected = torch.stack([policy(torch.stack([-row, row]))[1] for row in obs])
    torch.testing.assert_close(load_policy(run, "Right-v0")(obs.numpy()), expected)
