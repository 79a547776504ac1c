"""Gymnasium-Robotics on the required MuJoCo."""

import importlib
import sys
import types
from typing import Any

lazy import mujoco


def repair_joint_types() -> None:
    """Gives Gymnasium-Robotics' joint accessors plain integers for `mjtJoint`, if that package has been imported.

    Version 1.4.2 asserts that a NumPy integer is among `mjtJoint` members, which is false from MuJoCo 3.13 on.
    """
    if "gymnasium_robotics" not in sys.modules:
        return
    utils: Any = importlib.import_module("gymnasium_robotics.utils.mujoco_utils")
    if isinstance(utils.mujoco, types.ModuleType):
        joint_types = types.SimpleNamespace(**{name: int(x) for name, x in mujoco.mjtJoint.__members__.items()})
        utils.mujoco = types.SimpleNamespace(**vars(utils.mujoco) | {"mjtJoint": joint_types})
