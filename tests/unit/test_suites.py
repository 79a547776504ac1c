"""The maze, pickup and car suites against their simulators, and the user's own tasks."""

from contextlib import closing

from cenra_envs import load_suite, maze
from cenra_envs.car import ROUTES, CarEnv, lidar
from cenra_envs.pickup import PLACES, PickupEnv
from cenra_envs.processes import call_in_child

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from minigrid.core.mission import MissionSpace
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import FullyObsWrapper


@pytest.mark.parametrize("family", ["maze", "pickup", "car", "safety-car"])
def test_registered_environments(family):
    def check():  # in a child, because a process that has used OpenGL can no longer fork
        from gymnasium.utils.env_checker import check_env

        ids = [name for name in gym.registry if name.startswith(f"cenra/{family}-")]
        for name in ids:
            check_env(gym.make(name).unwrapped, skip_render_check=True)
        return len(ids)

    assert call_in_child(check) == 5


class StockMaze(MiniGridEnv):
    """MiniGrid's own rules, in which one of our moves is: turn, pick up a key, unlock the door, go forward."""

    def __init__(self, layout):
        super().__init__(MissionSpace(lambda: "exit"), grid_size=12, max_steps=500)
        self.layout = layout

    def _gen_grid(self, width, height):
        self.grid, self.agent_pos, self.agent_dir = maze.minigrid_of(self.layout, False), (1, 1), 0

    def move(self, direction):
        count, self.agent_dir = self.step_count, direction
        if getattr(self.grid.get(*self.front_pos), "type", None) == "key":
            self.step(self.actions.pickup)
            self.grid.get(*self.layout.door).toggle(self, self.layout.door)
        self.step_count = count
        return self.step(self.actions.forward)[1:4]


@given(st.sampled_from(sorted(maze.LAYOUTS)), st.integers(0, 1000), st.floats(0, 0.9))
def test_the_maze_equals_minigrid(task, seed, skill):
    ours, stock, rng = maze.MazeEnv(task), StockMaze(maze.LAYOUTS[task]), np.random.default_rng(seed)
    obs, outcome = ours.reset()[0], (0, False, False)
    stock.reset()
    while True:
        np.testing.assert_array_equal(obs, FullyObsWrapper(stock).observation({})["image"])
        if any(outcome[1:]):
            break
        action = int(rng.integers(4))
        if rng.random() < skill:
            action = min(range(4), key=lambda a: ours.layout.steps_to_goal(ours.layout.after(ours.state, a)))
        obs, *outcome, _ = ours.step(action)
        assert outcome == pytest.approx(stock.move(action))


def test_every_maze_needs_its_key_and_the_best_return_is_096():
    steps = [layout.steps_to_goal(maze.START) for layout in maze.LAYOUTS.values()]
    assert np.mean([1 - 0.9 * n / 500 for n in steps[:4]]) == pytest.approx(0.960, abs=5e-4)
    assert all((*layout.goal, False) not in layout.distances(maze.START) for layout in maze.LAYOUTS.values())


def test_maze_features_by_hand():
    env, suite = maze.MazeEnv("maze-5"), load_suite("2dmaze", "test")  # door (8, 5), key (3, 8), goal (10, 1)
    obs = torch.tensor(np.array([[env.observe((8, 6, False)), env.observe((8, 6, True))]]))
    before = [0.6, 0.1, 0, 1, -1.25, 0.5, 0, 0, 0, 0, 0, 0, 0, 1]
    after = [0.6, 0.1, 1, 0, 0, 0, 0, -0.25, 0.5, -1.25, 0, 0, 0, 0]
    torch.testing.assert_close(suite.features(obs)[0], torch.tensor([before, after]))
    assert suite.cells(obs).flatten().tolist() == [144 + 102, 102]


def test_arrows_are_scored_against_shortest_paths():
    suite, layout = load_suite("2dmaze", "test"), maze.LAYOUTS["maze-5"]
    reachable = layout.distances(maze.START)

    def closeness(features, action):
        states = [(round(4 * x + 5.6), round(4 * y + 5.6), key > 0) for x, y, key in features[0, :, :3].tolist()]
        move = int(action[0, 0])
        return torch.tensor(
            [
                [
                    -layout.steps_to_goal(layout.after(s, move)) if s in reachable and s[:2] != layout.goal else 0
                    for s in states
                ]
            ]
        )

    assert suite.inspect(closeness)[1] == {"arrows_on_shortest_path": 1}
    assert suite.inspect(lambda *pair: -closeness(*pair))[1] == {"arrows_on_shortest_path": 0}


@pytest.mark.parametrize("task", PLACES)
def test_pickup_equals_a_miniworld_of_its_own_and_can_be_solved(task):
    def play():
        ours, neighbour, other_task = PickupEnv(task), PickupEnv(task), PickupEnv("red-ball")
        obs, alone = ours.reset(seed=3)[0], type(ours.world)(task)
        reference = alone.reset(seed=int(np.random.default_rng(3).integers(2**63)))[0]
        assert np.abs(alone.agent.pos[[0, 2]] - 1).max() <= 0.4 and obs.shape == (60, 80, 3) and obs.std() > 20
        for step in range(100):
            np.testing.assert_array_equal(obs, reference)
            for env in (neighbour, other_task):
                env.step(1) if step % 7 else env.reset(seed=step)
            x, z = np.array(PLACES[task]) - alone.agent.pos[[0, 2]]
            turn = (np.arctan2(-z, x) - alone.agent.dir + np.pi) % (2 * np.pi) - np.pi
            action = 2 if abs(turn) < 0.2 else int(turn < 0)
            (obs, reward, terminated, *_), reference = ours.step(action), alone.step(action)[0]
            assert reward == terminated == (np.linalg.norm(np.array(PLACES[task]) - alone.agent.pos[[0, 2]]) < 1.5)
            if terminated:
                return True

    assert call_in_child(play)


@pytest.mark.parametrize("action", [(20, 0), (20, 0.2), (-10, -0.4), (8, 0.785)])
def test_our_car_drives_like_the_original(action):
    cars = [CarEnv("target-1", original) for original in (False, True)]
    np.testing.assert_allclose(*(car.reset()[0][3:] for car in cars), atol=1e-6)
    assert cars[0].model.body_mass.sum() == pytest.approx(cars[1].model.body_mass.sum(), abs=0.01)
    for _ in range(150):
        for car in cars:
            car.step(np.float32(action))
        assert np.linalg.norm(cars[0].body.xpos - cars[1].body.xpos) < 0.06


def test_at_full_speed_and_lock_our_car_turns_a_tenth_faster():
    """On average: the wheels hop there, and the original drifts 0.3 m from itself if it starts 0.01 mm higher."""
    cars = [CarEnv("target-1", original) for original in (False, True)]
    for car in cars:
        car.reset()
    speed_and_turn = [np.mean([car.step(np.float32([20, 0.785]))[0][[3, 8]] for _ in range(1000)], 0) for car in cars]
    speed, turn = np.divide(*speed_and_turn)
    assert speed == pytest.approx(0.96, abs=0.03) and turn == pytest.approx(1.11, abs=0.04), (speed, turn)


@pytest.mark.parametrize("task", ROUTES)
def test_a_driver_scores_alike_in_both_cars(task):
    """It steers at the goal, backwards if that lies behind, and slows down as it arrives."""
    suite, returns = load_suite("mujococar", "test"), []
    for car in (CarEnv(task), CarEnv(task, original=True)):
        obs, total = car.reset()[0], 0
        for _ in range(500):
            ahead, left = suite.features(torch.tensor(obs)[None, None])[0, 0, 8:10].tolist()
            speed = np.copysign(min(12, 20 * np.hypot(ahead, left)), ahead)
            obs, reward, *_ = car.step(np.array([speed, np.clip(np.arctan2(left, abs(ahead)), -0.7, 0.7)]))
            total += reward
        returns.append(total)
    assert returns[0] > 200 and returns[1] == pytest.approx(returns[0], rel=0.1)


def test_lidar_by_hand():
    bearing = 2.25 * 2 * np.pi / 16
    np.testing.assert_allclose(lidar(np.cos(bearing), np.sin(bearing)), [0, 0.5, 2 / 3, 1 / 6] + [0] * 12)
    np.testing.assert_allclose(lidar(np.cos(bearing), -np.sin(bearing)), [0] * 12 + [1 / 6, 2 / 3, 0.5, 0])
    assert not lidar(3.1, 0).any()


@given(st.floats(-2, 2), st.floats(-2, 2), st.floats(0, 6.28))
def test_the_cars_pose_is_read_from_its_observation(x, y, heading):
    env, suite = CarEnv("target-5"), load_suite("mujococar", "test")
    env.reset()
    env.data.qpos[:7] = *(env.goal + np.array([x, y])), 0.05, np.cos(heading / 2), 0, 0, np.sin(heading / 2)
    obs, in_goal = env.observe()
    obs = torch.tensor(obs)[None, None]
    assert suite.achieved(obs).flatten().tolist() == pytest.approx([x, y], abs=1e-4)
    assert in_goal == (np.hypot(x, y) <= 0.3)
    env.goal = env.goal + (shift := np.array([x, y]) / 2)
    moved = suite.features(torch.tensor(env.observe()[0])[None, None])
    torch.testing.assert_close(
        suite.with_goal(suite.features(obs), torch.tensor(shift).float()), moved, atol=1e-4, rtol=0
    )


def test_the_car_is_paid_for_every_step_in_the_goal():
    with closing(CarEnv("target-3")) as env:
        env.reset()
        env.data.qpos[:2] = ROUTES["target-3"][1]
        steps = [env.step(np.zeros(2))[1:4] for _ in range(1000)]
    assert steps == [(1, False, False)] * 999 + [(1, False, True)]


def test_cells_tell_discrete_states_apart():
    suite = load_suite("FrozenLake8x8-v1")
    assert len({tuple(cells) for cells in suite.cells(torch.eye(64)[None])[0].tolist()}) == 64
