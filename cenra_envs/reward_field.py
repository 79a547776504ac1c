"""A plot of what a reward agent has learned on Meta-World: the best-rewarded action in two slices of the states."""

from typing import Any

from cenra_envs.suite import RewardFunction, Suite

import torch
from torch import Tensor
lazy from matplotlib.figure import Figure

GRID_SIZE = 9
DIRECTION_COUNT = 12
OBJECT_POSITION = (0.0, 0.6, 0.02)  # pick-place's puck, on the table
GOAL_POSITION = (0.0, 0.8, 0.2)
HELD_GRIPPER_OPENING = 0.45


def build_observations(hand: Tensor, is_held: bool) -> Tensor:
    """Returns observations of a scene at rest, in which the object is on the table or in the gripper."""
    frame = torch.zeros(len(hand), 18)
    frame[:, :3] = hand
    frame[:, 3] = HELD_GRIPPER_OPENING if is_held else 1
    frame[:, 4:7] = hand - torch.tensor([0, 0, 0.04]) if is_held else torch.tensor(OBJECT_POSITION)
    frame[:, 10] = 1
    return torch.cat([frame, frame, torch.tensor(GOAL_POSITION).expand(len(hand), 3)], -1)


def find_best_actions(suite: Suite, knowledge_reward: RewardFunction, obs: Tensor) -> Tensor:
    """Among the directions in the vertical plane of the object and the goal, each with both gripper actions."""
    angle, grip = torch.cartesian_prod(
        torch.arange(DIRECTION_COUNT) * 2 * torch.pi / DIRECTION_COUNT, torch.tensor([-1.0, 1])
    ).T
    actions = torch.stack([0 * angle, angle.cos(), angle.sin(), grip], -1)
    features = suite.features(obs.expand(len(suite.tasks), -1, -1))
    rewards = [knowledge_reward(features, action.expand(*features.shape[:2], -1)) for action in actions]
    return actions[torch.stack(rewards)[:, suite.tasks.index(suite.plain_task())].argmax(0)]


def plot_reward_field(suite: Suite, knowledge_reward: RewardFunction) -> Any:
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    figure.suptitle(
        "The best-rewarded action at each position of the hand (blue: open the gripper, red: close it)", fontsize=10
    )
    y, z = torch.cartesian_prod(torch.linspace(0.48, 0.88, GRID_SIZE), torch.linspace(0.06, 0.34, GRID_SIZE)).T
    for axes, is_held in zip(figure.subplots(1, 2, sharey=True), (False, True), strict=True):
        best = find_best_actions(suite, knowledge_reward, build_observations(torch.stack([0 * y, y, z], -1), is_held))
        colours = ["C3" if grip > 0 else "C0" for grip in best[:, 3]]
        axes.quiver(y, z, best[:, 1], best[:, 2], color=colours, pivot="middle")
        axes.plot(*GOAL_POSITION[1:], "k*", markersize=12, label="goal")
        if not is_held:
            axes.plot(*OBJECT_POSITION[1:], "ko", label="object")
            figure.legend(loc="outside lower center", ncols=2, frameon=False)
        axes.set(
            title="The object is in the gripper" if is_held else "The object is on the table", xlabel="y (m)", aspect=1
        )
    figure.axes[0].set_ylabel("z (m)")
    return figure
