"""Missions, MiniGrid's view, and tasks whose spaces differ in size."""

import itertools

import cenra_dqn
import cenra_sac
import sac_baseline
from cenra_envs import KnowledgeReward, Stop, load_suite
from cenra_envs.catalog import clean_env_id
from cenra_envs.grid_worlds import COLOURS, TYPES
from cenra_envs.processes import forking
from cenra_envs.text import encode_text
from cenra_utils.evaluate import load_policy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import checkpoint, result, train
from minigrid.core import constants


@pytest.fixture
def register(monkeypatch):
    def add(name, factory):
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, factory))
        return name

    return add


def load_in_process(env_id):
    with forking(False):
        return load_suite(clean_env_id(env_id))


def test_text_is_encoded_by_its_words_and_their_order():
    assert np.array_equal(encode_text("Go to  the RED ball.\r\n"), encode_text("go to the red ball"))
    assert not np.array_equal(encode_text("put the key on the box"), encode_text("put the box on the key"))


def test_the_grid_codes_are_minigrids():
    assert {name: code for code, name in enumerate(TYPES)} == constants.OBJECT_TO_IDX
    assert {name: code for code, name in enumerate(COLOURS)} == constants.COLOR_TO_IDX


def test_exactly_the_object_that_a_mission_names_is_marked():
    grid = load_in_process("BabyAI-GoToObj-v0").grid
    objects = list(itertools.product(COLOURS, ("key", "ball", "box", "door")))
    kind = torch.tensor([TYPES.index(name) for _, name in objects])
    colour = torch.tensor([COLOURS.index(name) for name, _ in objects])
    for start, named in itertools.product(("go to the", "go to a", "pick up the"), objects):
        mission = torch.tensor(encode_text(f"{start} {' '.join(named)}")).float()
        assert grid.find_mentioned(mission, kind, colour).tolist() == [each == named for each in objects]


def test_the_named_objects_offset_is_minigrids_own():
    suite = load_in_process("BabyAI-GoToObj-v0")
    env, visible_count = suite.make(suite.tasks[0]), 0
    for seed in range(20):
        features = suite.features(torch.tensor(env.reset(seed=seed)[0])[None, None])[0, 0]
        world = env.unwrapped
        cell = world.relative_coords(*world.instrs.desc.obj_poss[0])
        assert features[0] == (cell is not None)
        if cell is not None:
            visible_count += 1
            assert (3 * features[2:4]).tolist() == pytest.approx([cell[0] - 3, 6 - cell[1]])
    assert visible_count > 4


@pytest.mark.whole
@pytest.mark.parametrize(
    "env_id",
    [
        "MiniGrid-GoToObject-6x6-N2-v1,MiniGrid-KeyCorridorS3R1-v0",
        pytest.param("BabyAI-GoToObj-v0,BabyAI-GoToLocal-v0", marks=pytest.mark.slow),
    ],
)
def test_tasks_with_missions_train_and_report_success(env_id):
    run = train(cenra_dqn, env_id=env_id, total_timesteps=560, eval_episodes=1, num_workers=0)
    assert result(run)["mean_success"] is not None
    env = KnowledgeReward(gym.make(env_id.split(",")[0]), run)
    env.reset(seed=0)
    assert env.step(0)[4]["knowledge_reward"] < 0


class Instructed(gym.Env):
    """One step, which pays if the action is the one that the text asks for."""

    observation_space = spaces.Dict(x=spaces.Box(-1, 1, (1,)), order=spaces.Text(30))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers(2)
        self.obs = {"x": np.zeros(1, np.float32), "order": ("left and not right", "right and not left")[self.answer]}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.answer), True, False, {}


def test_a_policy_follows_any_text(register):
    flags = {"total_timesteps": 800, "eval_episodes": 20, "num_workers": 0, "reward_agent": "none", "batch_size": 32}
    assert result(train(cenra_dqn, env_id=register("Own-v0", Instructed), **flags))["mean_return"] == 1


def test_an_agent_from_before_the_grid_features_is_read_as_it_was_trained():
    flags = {"total_timesteps": 560, "eval_episodes": 1, "num_workers": 0}
    source = train(cenra_dqn, env_id="MiniGrid-Empty-5x5-v0", grid_features=False, run_dir="source", **flags)
    run = train(cenra_dqn, env_id="MiniGrid-Empty-6x6-v0", reward_agent_file=source, **flags)
    assert checkpoint(run)["modules"]["agents.actors.net.layers.0.weight"].shape[1] == 7 * 7 * 3 + 4


class Echo(gym.Env):
    """One step. The last entry of the action should say whether the last entry of the observation is high."""

    def __init__(self, size, scale, action_space):
        self.observation_space = spaces.Dict(a=spaces.Box(-scale, scale, (size,)), b=spaces.Box(0, 1, (1,)))
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        space = self.observation_space["a"]
        self.obs = {"a": space.high * self.np_random.choice(np.float32([-1, 1]), space.shape), "b": np.ones(1, "f")}
        return self.obs, {}

    def step(self, action):
        space = self.action_space
        assert space.contains(action)
        is_high = (
            action == space.start + space.n - 1 if space.shape == () else action[-1] > (space.low + space.high)[-1] / 2
        )
        return self.obs, float(is_high == (self.obs["a"][-1] > 0)), True, False, {}


@pytest.mark.whole
@pytest.mark.parametrize(
    ("script", "action_spaces"),
    [
        (cenra_sac, [spaces.Box(4, 6, (1,)), spaces.Box(-1, 1, (3,))]),
        (cenra_dqn, [spaces.Discrete(2, start=5), spaces.Discrete(3)]),
    ],
    ids=["sac", "dqn"],
)
def test_tasks_of_unequal_sizes_learn_and_export_their_own_sizes(register, script, action_spaces):
    envs = {"Small-v0": (1, 1000.0, action_spaces[0]), "Large-v0": (3, 0.001, action_spaces[1])}
    env_id = ",".join(register(name, lambda options=options: Echo(*options)) for name, options in envs.items())
    flags = {"total_timesteps": 1200, "batch_size": 32, "updates_per_step": 2, "eval_episodes": 20, "num_workers": 0}
    run = train(script, env_id=env_id, **flags)
    assert result(run)["mean_return"] == 1
    assert checkpoint(run)["modules"]["reward_agent.critic.net.head.weight"].shape[0] == 1
    for name in envs:
        policy, env = load_policy(run, name), KnowledgeReward(gym.make(name, disable_env_checker=True), run)
        for seed in range(5):
            obs = spaces.flatten(env.observation_space, env.reset(seed=seed)[0])
            action = policy(obs[None])[0].numpy()
            assert action.shape == env.action_space.shape and env.step(action[()])[4]["env_reward"] == 1


def test_a_task_of_its_own_scale_keeps_it_under_a_transferred_agent(register):
    sizes = {"A-v0": (1, 1.0), "B-v0": (3, 2.0), "C-v0": (3, 4.0)}
    for name, options in sizes.items():
        register(name, lambda options=options: Echo(*options, spaces.Box(-1, 1, (1,))))
    source = train(cenra_sac, env_id="A-v0,B-v0", run_dir="source", total_timesteps=64, num_workers=0)
    run = train(cenra_sac, env_id="C-v0", reward_agent_file=source, total_timesteps=64, num_workers=0)
    assert checkpoint(run)["modules"]["suite.scale"].tolist() == [4, 4, 4, 0.5]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"hidden_size": 10**6}, "the networks need .* lower --hidden-size"),
        ({"batch_size": 10**11}, "the batches need .* lower --batch-size"),
        ({"reward_batch_size": 10**11}, "the batches need .* lower --reward-batch-size"),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_before_the_run_starts(flags, words, tmp_path):
    with pytest.raises(Stop, match=words):
        train(cenra_sac, **flags)
    assert not (tmp_path / "run").exists()


def test_an_allocation_that_fails_later_is_one_line(monkeypatch):
    monkeypatch.setattr(sac_baseline.PolicyAgents, "update", lambda *_: torch.empty(10**15))
    with pytest.raises(Stop, match="out of memory"):
        train(sac_baseline)
