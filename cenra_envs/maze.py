"""2DMaze: MiniGrid mazes in which the agent fetches a key, passes a door and reaches a goal."""

from collections import deque
from typing import Any, NamedTuple

from cenra_envs.descriptions import MAZE
from cenra_envs.suite import RewardFunction, Suite

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
lazy from matplotlib.figure import Figure
lazy from minigrid.core.grid import Grid
lazy from minigrid.core.world_object import Door, Goal, Key, Wall

Cell = tuple[int, int]
State = tuple[int, int, bool]  # x, y, whether the agent has the key

SIZE, START, EPISODE_STEPS = 12, (1, 1, False), 500
MOVES = ((1, 0), (0, 1), (-1, 0), (0, -1))  # MiniGrid's directions: right, down, left, up
EMPTY, WALL, DOOR, KEY, GOAL, AGENT = 1, 2, 4, 5, 8, 10  # MiniGrid's object codes
OBSERVATION_SPACE = gym.spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8)


def wall(xs: Cell, ys: Cell) -> set[Cell]:
    return {(x, y) for x in range(xs[0], xs[1] + 1) for y in range(ys[0], ys[1] + 1)}


class Layout(NamedTuple):
    walls: set[Cell]  # the door replaces one of them
    door: Cell
    key: Cell
    goal: Cell

    def is_free(self, x: int, y: int, has_key: bool) -> bool:
        return has_key if (x, y) == self.door else 0 < x < SIZE - 1 and 0 < y < SIZE - 1 and (x, y) not in self.walls

    def after(self, state: State, action: int) -> State:
        x, y = state[0] + MOVES[action][0], state[1] + MOVES[action][1]
        return (x, y, state[2] or (x, y) == self.key) if self.is_free(x, y, state[2]) else state

    def distances(self, source: State) -> dict[State, int]:
        """The fewest steps to each state that can be reached."""
        found, queue = {source: 0}, deque([source])
        while queue:
            state = queue.popleft()
            for action in range(4) if state[:2] != self.goal else ():
                if (successor := self.after(state, action)) not in found:
                    found[successor] = found[state] + 1
                    queue.append(successor)
        return found

    def steps_to_goal(self, state: State) -> int:
        return self.distances(state)[*self.goal, True]


LAYOUTS = {
    "maze-1": Layout(wall((6, 6), (1, 10)), (6, 3), (2, 8), (10, 10)),
    # Without the wall at (5, 5), which the paper's authors do not have, this maze can be solved with no key.
    "maze-2": Layout(wall((1, 4), (4, 4)) | {(5, 5)} | wall((5, 10), (6, 6)), (4, 4), (6, 2), (5, 10)),
    "maze-3": Layout(wall((5, 5), (1, 7)) | wall((6, 10), (7, 7)), (7, 7), (2, 9), (10, 4)),
    "maze-4": Layout(wall((6, 6), (5, 10)) | wall((7, 10), (4, 4)), (6, 7), (7, 2), (10, 10)),
    "maze-5": Layout(wall((6, 6), (1, 5)) | wall((7, 10), (5, 5)), (8, 5), (3, 8), (10, 1)),
}


def minigrid_of(layout: Layout, has_key: bool) -> Any:
    grid = Grid(SIZE, SIZE)
    grid.wall_rect(0, 0, SIZE, SIZE)
    for cell in layout.walls:
        grid.set(*cell, Wall())
    grid.set(*layout.door, Door("yellow", is_open=has_key, is_locked=not has_key))
    grid.set(*layout.key, None if has_key else Key("yellow"))
    grid.set(*layout.goal, Goal())
    return grid


class MazeEnv(gym.Env):
    """An action moves one cell. Stepping on the key takes it and opens the door.

    The observation is that of MiniGrid's `FullyObsWrapper`. A maze has only two grids, so each is encoded once.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, task: str, render_mode: str | None = None) -> None:
        self.observation_space, self.action_space = OBSERVATION_SPACE, gym.spaces.Discrete(4)
        self.layout, self.render_mode = LAYOUTS[task], render_mode
        self.grids = [minigrid_of(self.layout, has_key) for has_key in (False, True)]
        self.encodings = [grid.encode() for grid in self.grids]

    def observe(self, state: State, direction: int = 0) -> np.ndarray:
        obs = self.encodings[state[2]].copy()
        obs[state[:2]] = AGENT, 0, direction
        return obs

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.direction, self.steps = START, 0, 0
        return self.observe(START), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.direction, self.steps = int(action), self.steps + 1
        self.state = self.layout.after(self.state, self.direction)
        success = self.state[:2] == self.layout.goal
        reward = success * (1 - 0.9 * self.steps / EPISODE_STEPS)
        obs = self.observe(self.state, self.direction)
        return obs, reward, success, self.steps >= EPISODE_STEPS, {"success": success}

    def render(self) -> Any:
        return self.grids[self.state[2]].render(32, self.state[:2], self.direction)


class Maze(Suite):
    train_tasks, test_tasks = ("maze-1", "maze-2", "maze-3", "maze-4"), ("maze-5",)
    observation_space, action_space = OBSERVATION_SPACE, gym.spaces.Discrete(4)
    kinds, deterministic, own_randomness = ("2dmaze",), True, True
    descriptions, num_cells = MAZE, 2 * SIZE**2
    codes: Tensor
    coordinates: Tensor
    neighbours: Tensor

    def __init__(self, split: str = "train", raw: bool = False) -> None:
        super().__init__(split, raw)
        self.constant("codes", [[AGENT], [KEY], [DOOR], [GOAL], [WALL]], torch.uint8)
        self.constant("coordinates", [(x, y, 1) for x in range(SIZE) for y in range(SIZE)])
        self.constant("neighbours", [dx * SIZE + dy for dx, dy in MOVES], torch.int64)

    def make(self, task: str, render_mode: str | None = None) -> gym.Env:
        return MazeEnv(task, render_mode)

    def locate(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A plane for each code, [..., 5, 144]; the agent's cell, [..., 1]; (x, y, is it visible) of four things."""
        planes = (obs[..., 0].flatten(2)[:, :, None] == self.codes).float()
        places = planes[:, :, :4] @ self.coordinates
        return planes, (places[:, :, 0, :1] * SIZE + places[:, :, 0, 1:2]).long(), places

    def features(self, obs: Tensor) -> Tensor:
        """Offsets from the agent to what matters now, and which ways are shut. These carry over to a new maze."""
        planes, cell, places = self.locate(obs)
        if self.raw:
            return planes.flatten(2)
        agent, no_key = places[:, :, 0, :2], places[:, :, 1, 2:]
        to_key, to_door, to_goal = ((places[..., :2] - agent[:, :, None]) * places[..., 2:] / 4).unbind(2)[1:]
        shut = (planes[:, :, 4] + planes[:, :, 2] * no_key).gather(2, (cell + self.neighbours) % SIZE**2)
        has_key = 1 - no_key
        return torch.cat([agent / 4 - 1.4, has_key, no_key, to_key, to_door * has_key, to_goal * has_key, shut], -1)

    def cells(self, obs: Tensor) -> Tensor:
        _, cell, places = self.locate(obs)
        return cell + SIZE**2 * places[:, :, 1, 2:].long()

    def best_actions(self, knowledge_reward: RewardFunction) -> list[dict[State, int]]:
        """For each task, the best-rewarded action in every state in which the agent could be put."""
        states = [(x, y, has_key) for has_key in (False, True) for x in range(1, 11) for y in range(1, 11)]
        envs = [MazeEnv(task) for task in self.tasks]
        features = self.features(torch.from_numpy(np.array([[env.observe(state) for state in states] for env in envs])))
        rewards = [knowledge_reward(features, torch.full(features.shape[:2], action)) for action in range(4)]
        return [
            {
                (x, y, has_key): action
                for (x, y, has_key), action in zip(states, best, strict=True)
                if env.layout.is_free(x, y, has_key) and (x, y) not in (env.layout.goal, has_key or env.layout.key)
            }
            for env, best in zip(envs, torch.stack(rewards).argmax(0).tolist(), strict=True)
        ]

    def inspect(self, knowledge_reward: RewardFunction) -> tuple[dict[str, Any], dict[str, float]]:
        """The paper's Figures 5 and 7, and the share of arrows in reachable states that lie on a shortest path."""
        figure = Figure(figsize=(max(3.2 * len(self.tasks), 5), 7), layout="constrained")
        figure.suptitle("The best-rewarded action\nred: not on a shortest path, grey: cannot be reached", fontsize=10)
        columns = figure.subplots(2, len(self.tasks), squeeze=False).T
        verdicts: list[bool] = []
        for task, arrows, column in zip(self.tasks, self.best_actions(knowledge_reward), columns, strict=True):
            layout = LAYOUTS[task]
            steps = {state: layout.steps_to_goal(state) for state in layout.distances(START)}
            right = {state: steps[layout.after(state, arrows[state])] < steps[state] for state in arrows.keys() & steps}
            verdicts += right.values()
            for has_key, axes in zip((False, True), column, strict=True):
                picture = minigrid_of(layout, has_key).render(32, (-1, -1))
                axes.imshow(picture, extent=(-0.5, SIZE - 0.5, SIZE - 0.5, -0.5))
                shown = [state for state in arrows if state[2] == has_key]
                colours = [{True: "white", False: "red", None: "dimgrey"}[right.get(state)] for state in shown]
                places, moves = np.array(shown)[:, :2].T, np.array([MOVES[arrows[state]] for state in shown]).T
                axes.quiver(*places, *moves, color=colours, angles="xy", pivot="middle", scale=18, width=0.008)
                axes.set(title=f"{task}, {'after' if has_key else 'before'} the key", xticks=[], yticks=[])
        return {"arrows": figure}, {"arrows_on_shortest_path": sum(verdicts) / len(verdicts)}
