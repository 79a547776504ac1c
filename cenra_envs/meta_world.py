"""Meta-World's benchmarks with a visible goal, a new start in each episode, and a sparse or dense reward."""

import functools
import math
import types
from typing import Any, ClassVar, Self

from cenra_envs.descriptions import META_WORLD
from cenra_envs.reward_field import plot_reward_field
from cenra_envs.suite import RewardFunction, Suite

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
lazy import mujoco
lazy from metaworld.env_dict import ALL_V3_ENVIRONMENTS

# fmt: off
ML10_TRAIN = ("reach", "push", "pick-place", "door-open", "drawer-close", "button-press-topdown", "peg-insert-side",
              "window-open", "sweep", "basketball")
ML10_TEST = ("drawer-open", "door-close", "shelf-place", "sweep-into", "lever-pull")
ML45_TRAIN = ("assembly", "basketball", "button-press-topdown", "button-press-topdown-wall", "button-press",
              "button-press-wall", "coffee-button", "coffee-pull", "coffee-push", "dial-turn", "disassemble",
              "door-close", "door-open", "drawer-close", "drawer-open", "faucet-open", "faucet-close", "hammer",
              "handle-press-side", "handle-press", "handle-pull-side", "handle-pull", "lever-pull", "pick-place-wall",
              "pick-out-of-hole", "push-back", "pick-place", "plate-slide", "plate-slide-side", "plate-slide-back",
              "plate-slide-back-side", "peg-insert-side", "peg-unplug-side", "soccer", "stick-push", "stick-pull",
              "push-wall", "push", "reach-wall", "reach", "shelf-place", "sweep-into", "sweep", "window-open",
              "window-close")
ML45_TEST = ("bin-picking", "box-close", "hand-insert", "door-lock", "door-unlock")
MT10_TASKS = ("reach", "push", "pick-place", "door-open", "drawer-open", "drawer-close", "button-press-topdown",
              "peg-insert-side", "window-open", "window-close")
CW10_TASKS = ("hammer", "push-wall", "faucet-close", "push-back", "stick-pull", "handle-press-side", "push",
              "shelf-place", "window-close", "peg-unplug-side")
ALL_TASKS = tuple(sorted(ML45_TRAIN + ML45_TEST))
# A stock reset lets the scene settle for 250 physics steps. Only here does the outcome depend on the drawn start.
SETTLE_ANEW = {"box-close", "disassemble", "door-lock", "door-unlock", "handle-press", "handle-press-side",
               "handle-pull", "handle-pull-side", "peg-unplug-side"}
# fmt: on
EPISODE_STEPS = 500
OBSERVATION_SPACE = gym.spaces.Box(-np.inf, np.inf, (39,), np.float32)
ACTION_SPACE = gym.spaces.Box(-1.0, 1.0, (4,), np.float32)
Transition = tuple[np.ndarray, float, bool, bool, dict]


class QuickRotation:
    """The one use that Meta-World makes of SciPy's `Rotation`, which checks its input for as long as a step takes."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.rows = matrix.tolist()

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Self:
        return cls(matrix)

    def as_quat(self) -> np.ndarray:
        """(x, y, z, w), with SciPy's sign: the largest component is positive."""
        (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = self.rows
        trace = xx + yy + zz
        candidates = (
            (1 - trace + 2 * xx, yx + xy, zx + xz, zy - yz),
            (yx + xy, 1 - trace + 2 * yy, zy + yz, xz - zx),
            (zx + xz, zy + yz, 1 - trace + 2 * zz, yx - xy),
            (zy - yz, xz - zx, yx - xy, 1 + trace),
        )
        sizes = (xx, yy, zz, trace)
        quaternion = candidates[sizes.index(max(sizes))]
        return np.array(quaternion) / math.hypot(*quaternion)


@functools.cache
def simulator_class(task: str) -> type:
    """Meta-World's class for a task, made quick to build and to reset.

    Its instances share one MuJoCo model, which takes 20 MB and 0.1 s. A reset moves bodies and sites within that
    model, so each instance keeps its own placement and calls `place` before it simulates.
    """
    stock = ALL_V3_ENVIRONMENTS[f"{task}-v3"]
    # The dense reward's costliest terms, which `succeeded` switches off. Only stick-push's success reads one of them.
    unused = ["_gripper_caging_reward"] + ["touching_object"] * (task != "stick-push")
    shortcuts = dict.fromkeys(unused, lambda *_, **__: 0.0)

    class Simulator(stock):  # type: ignore[misc, valid-type]
        _get_quat_objects = types.FunctionType(
            stock._get_quat_objects.__code__, stock._get_quat_objects.__globals__ | {"Rotation": QuickRotation}
        )
        shared_model: ClassVar[Any] = None
        as_loaded: ClassVar[tuple[np.ndarray, np.ndarray]]
        settled: ClassVar[Any] = None
        rehearsing = False

        def _initialize_simulation(self) -> tuple[Any, Any]:
            if Simulator.shared_model is None:
                model = Simulator.shared_model = super()._initialize_simulation()[0]
                Simulator.as_loaded = model.body_pos.copy(), model.site_pos.copy()
            self.model, self.placement = Simulator.shared_model, Simulator.as_loaded
            self.place()
            return self.model, mujoco.MjData(self.model)

        def place(self) -> None:
            self.model.body_pos, self.model.site_pos = self.placement

        def start(self, seed: int) -> None:
            """Equals a stock reset on a frozen start vector. That, too, places everything twice."""
            self.placement = Simulator.as_loaded
            self.place()
            self.curr_path_length = 0
            for self.rehearsing in (True, False):
                self.np_random = np.random.default_rng(seed)
                mujoco.mj_resetData(self.model, self.data)
                self.reset_model()
            self.placement = self.model.body_pos.copy(), self.model.site_pos.copy()
            mujoco.mj_forward(self.model, self.data)  # or window-close reports its handle 20 cm off
            self._prev_obs = self._get_curr_obs_combined_no_goal()

        def _reset_hand(self, steps: int = 50) -> None:
            if self.rehearsing:
                mujoco.mj_kinematics(self.model, self.data)
                self.init_tcp = self.tcp_center
                return
            if Simulator.settled is None or task in SETTLE_ANEW:
                super()._reset_hand(steps)
                Simulator.settled = np.empty(mujoco.mj_stateSize(self.model, mujoco.mjtState.mjSTATE_INTEGRATION))
                mujoco.mj_getState(self.model, self.data, Simulator.settled, mujoco.mjtState.mjSTATE_INTEGRATION)
            mujoco.mj_setState(self.model, self.data, Simulator.settled, mujoco.mjtState.mjSTATE_INTEGRATION)
            mujoco.mj_forward(self.model, self.data)
            super()._reset_hand(steps=0)

        def leap(self, action: np.ndarray, steps: int) -> np.ndarray:
            """The observation after `steps` stock steps, for little more than the physics."""
            model, data, mocap = self.model, self.data, self.data.mocap_pos[0]
            data.ctrl = action[3], -action[3]
            move = action[:3] * self.action_scale
            for step in range(steps):
                if step == steps - 1 and step > 0:
                    mujoco.mj_kinematics(model, data)
                    self._prev_obs = self.frame()
                np.minimum(np.maximum(mocap + move, self.mocap_low), self.mocap_high, out=mocap)
                mujoco.mj_step(model, data, self.frame_skip)
            mujoco.mj_forward(model, data)
            self.curr_path_length += steps
            frame, space = self.frame(), self.sawyer_observation_space
            obs = np.concatenate([frame, self._prev_obs, self._target_pos])
            self._prev_obs = frame
            return np.minimum(np.maximum(obs, space.low), space.high)

        def succeeded(self, obs: np.ndarray, action: np.ndarray) -> bool:
            self.__dict__.update(shortcuts)
            success = self.evaluate_state(obs, action)[1]["success"]
            for name in shortcuts:
                delattr(self, name)
            return bool(success)

        def frame(self) -> np.ndarray:
            """`_get_curr_obs_combined_no_goal` without its splitting and stacking of arrays."""
            frame, positions, turns = np.zeros(18), self._get_pos_objects(), self._get_quat_objects()
            gap = self.data.body("rightclaw").xpos - self.data.body("leftclaw").xpos
            frame[:3], frame[3] = self.get_endeff_pos(), min(gap.dot(gap) ** 0.5 / 0.1, 1.0)
            frame[4:7], frame[7:11] = positions[:3], turns[:4]
            if len(positions) > 3:
                frame[11:14], frame[14:18] = positions[3:], turns[4:]
            return frame

    return Simulator


class MetaWorldEnv(gym.Env):
    """One task. The first success pays 1 and ends the episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 80}  # noqa: RUF012

    def __init__(self, task: str, render_mode: str | None = None) -> None:
        self.observation_space, self.action_space, self.render_mode = OBSERVATION_SPACE, ACTION_SPACE, render_mode
        self.sim = simulator_class(task)(render_mode=render_mode, camera_name="corner", width=320, height=320)
        self.sim._set_task_called, self.sim._freeze_rand_vec, self.sim.seeded_rand_vec = True, False, True
        self.sim._partially_observable = False
        del self.sim.sawyer_observation_space  # cached with the goal's bounds at zero, to which `step` would clip

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.sim.start(self.np_random.integers(2**63))
        space = self.sim.sawyer_observation_space
        return self.sim._get_obs().clip(space.low, space.high).astype(np.float32), {}

    def step(self, action: np.ndarray) -> Transition:
        self.sim.place()
        obs, reward, _, _, info = self.sim.step(action)
        return self.outcome(obs, bool(info["success"]), reward)

    def leap(self, action: np.ndarray, steps: int) -> Transition:
        """Repeats an action for training, and tests for success after the last step only."""
        self.sim.place()
        obs = self.sim.leap(action, steps)
        return self.outcome(obs, self.sim.succeeded(obs, action))

    def outcome(self, obs: np.ndarray, success: bool, _dense: float = 0.0) -> Transition:
        truncated = self.sim.curr_path_length >= EPISODE_STEPS
        return obs.astype(np.float32), float(success), success, truncated, {"success": success}

    def render(self) -> Any:
        self.sim.place()
        return self.sim.render()[::-1, ::-1]  # the corner camera hangs upside down

    def close(self) -> None:
        self.sim.close()


class DenseMetaWorldEnv(MetaWorldEnv):
    """One task with Meta-World's own reward. Success does not end an episode, or hovering near it would pay more."""

    def leap(self, action: np.ndarray, steps: int) -> Transition:
        """Repeats an action for training: the sum of the steps' rewards, and whether any step succeeded."""
        self.sim.place()
        total, success = 0.0, False
        for _ in range(min(steps, EPISODE_STEPS - self.sim.curr_path_length)):
            obs = self.sim.leap(action, 1)
            reward, info = self.sim.evaluate_state(obs, action)
            total, success = total + reward, success or bool(info["success"])
        return self.outcome(obs, success, total)

    def outcome(self, obs: np.ndarray, success: bool, dense: float = 0.0) -> Transition:
        obs, _, _, truncated, info = super().outcome(obs, success)
        return obs, float(dense), False, truncated, info


class ML10(Suite):
    """Observation: hand 0:3, gripper 3, object 4:11, second object 11:18, the same a step ago 18:36, goal 36:39."""

    train_tasks: tuple[str, ...] = ML10_TRAIN
    test_tasks: tuple[str, ...] = ML10_TEST
    observation_space, action_space = OBSERVATION_SPACE, ACTION_SPACE
    descriptions, env_class = META_WORLD, MetaWorldEnv
    kinds: ClassVar[tuple[str, ...]] = ("meta-world",)
    has_goals, approximate_goals, own_randomness = True, True, True
    step_limit = EPISODE_STEPS
    num_cells, cell_weights = 32**3 + 2 * 16**3, (1.0, 0.3)
    hand_is_object: Tensor
    center: Tensor
    table_low: Tensor
    table_high: Tensor
    cell_size: Tensor
    center_cell: Tensor
    place_values: Tensor

    def __init__(self, split: str = "train", raw: bool = False) -> None:
        super().__init__(split, raw)
        self.constant("hand_is_object", [[[task.startswith("reach")]] for task in self.tasks], torch.bool)
        self.constant("center", [0, 0.65, 0.15])
        self.constant("table_low", [-0.55, -0.35, -0.15])
        self.constant("table_high", [0.55, 0.35, 0.31])
        self.constant("cell_size", [0.04, 0.04, 0.015])
        self.constant("center_cell", [16, 16, 10])
        self.constant("place_values", [[32**2, 32, 1], [2 * 16**2, 2 * 16, 2]], torch.int64)

    @classmethod
    def all_tasks(cls) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*super().all_tasks(), *ALL_TASKS)))

    def make(self, task: str, render_mode: str | None = None) -> gym.Env:
        return self.env_class(task, render_mode)

    def plain_task(self) -> str:
        return min(self.tasks, key=lambda task: task.startswith("reach"))

    def inspect(self, knowledge_reward: RewardFunction) -> tuple[dict[str, Any], dict[str, float]]:
        return {"arrows": plot_reward_field(self, knowledge_reward)}, {}

    def achieved(self, obs: Tensor) -> Tensor:
        return torch.where(self.hand_is_object, obs[..., :3], obs[..., 4:7])

    def desired(self, obs: Tensor) -> Tensor:
        return obs[..., 36:]

    def features(self, obs: Tensor) -> Tensor:
        if self.raw:
            return obs.clone()
        hand, gripper, thing, second = obs[..., :3], obs[..., 3:4], self.achieved(obs), obs[..., 11:14]
        goal_free = [
            (thing - self.center) * 5,
            (second - thing) * (second[..., 1:2] != 0) * 8,
            *offset_features(thing - hand),
            (hand - self.center) * 5,
            (hand - obs[..., 18:21]) * 80,
            (obs[..., 4:7] - obs[..., 22:25]) * 80,
            gripper * 2 - 1,
            (gripper - obs[..., 21:22]) * 20,
            thing[..., 2:] * 8,
            hand[..., 2:] * 8,
            obs[..., 7:11],
        ]
        return self.with_goal(torch.cat(goal_free, -1).clamp(-5, 5), obs[..., 36:])

    def with_goal(self, features: Tensor, goal: Tensor) -> Tensor:
        if self.raw:
            return torch.cat([features[..., :36], goal], -1)
        to_goal, to_second = goal - (features[..., :3] / 5 + self.center), features[..., 3:6]
        second_to_goal = (to_goal * 8 - to_second) * (to_second != 0).any(-1, keepdim=True)
        return torch.cat([features[..., :30], *offset_features(to_goal), second_to_goal], -1).clamp(-5, 5)

    def reached(self, achieved: Tensor, goal: Tensor) -> Tensor:
        return (achieved - goal).norm(dim=-1) < 0.04

    def portable_features(self) -> Tensor:
        """Not the places on the table or the object's turn, which give the task away.

        Nor the velocities: an imitator would learn to go on as it was going, and never to begin.
        """
        mask = super().portable_features()
        mask[[] if self.raw else [0, 1, 13, 14, *range(16, 22), 23, *range(26, 30)]] = 0
        return mask

    def cells(self, obs: Tensor) -> Tensor:
        """Where the object is; and where it is from the hand, to 2.5 cm, with the gripper open or shut.

        The first cells are 4 cm wide but 1.5 cm high, so that lifting is as novel as pushing across the table.
        """
        thing = self.achieved(obs)
        on_table = (
            (thing - self.center).clamp(self.table_low, self.table_high) / self.cell_size + self.center_cell
        ).long()
        from_hand = ((thing - obs[..., :3]).clamp(-0.15, 0.15) / 0.025 + 8).long()
        grasp = 32**3 + (from_hand * self.place_values[1]).sum(-1) + (obs[..., 3] > 0.6)
        return torch.stack([(on_table * self.place_values[0]).sum(-1), grasp], -1)


def offset_features(offset: Tensor) -> list[Tensor]:
    """An offset in metres at two scales, of which the tanh resolves the last centimetres, and its length."""
    return [offset * 8, torch.tanh(offset * 30), offset.norm(dim=-1, keepdim=True) * 8]


class ML50(ML10):
    """ML45, which the paper calls ML50 for its 45 + 5 tasks."""

    train_tasks: tuple[str, ...] = ML45_TRAIN
    test_tasks: tuple[str, ...] = ML45_TEST
    kinds: ClassVar[tuple[str, ...]] = ("meta-world", "many-tasks")


class MT10(ML10):
    train_tasks, test_tasks = MT10_TASKS, ()


class MT50(ML50):
    train_tasks, test_tasks = ALL_TASKS, ()


class CW10(ML10):
    """Continual World's tasks, in its order."""

    train_tasks, test_tasks = CW10_TASKS, ()


class DenseML10(ML10):
    env_class, kinds = DenseMetaWorldEnv, (*ML10.kinds, "dense")
    approximate_goals = False


class DenseML50(ML50):
    env_class, kinds = DenseMetaWorldEnv, (*ML50.kinds, "dense")
    approximate_goals = False


class DenseMT10(DenseML10):
    train_tasks, test_tasks = MT10_TASKS, ()


class DenseMT50(DenseML50):
    train_tasks, test_tasks = ALL_TASKS, ()
