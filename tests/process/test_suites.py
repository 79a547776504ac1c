"""The maze, pickup and car suites against their simulators, and the user's own tasks."""

import re
from pathlib import Path

import cenra_dqn
import cenra_sac

import imageio.v3 as iio
import pytest
from helpers import (
    ROOT,
    argv,
    complete,
    mark_slow_except,
    result,
)


def test_missing_opengl_is_one_line():
    Path("sitecustomize.py").write_text(
        "import ctypes\nload = ctypes.CDLL.__init__\n"
        "ctypes.CDLL.__init__ = lambda self, name, *a, **k: load(self, name and name.replace('GL', 'absent'), *a, **k)"
    )
    done = complete(cenra_dqn.__file__, "--env-id", "3dpickup", env={"PYTHONPATH": "."})
    assert done.returncode == 1
    assert re.fullmatch(r"error: 3dpickup cannot start OpenGL .*apt-get install libegl1 .*\n", done.stderr)


@pytest.mark.slow
def test_the_suite_in_the_docs_trains():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-tasks.md").read_text(), re.DOTALL)[1]
    Path("pendulums.py").write_text(example)
    for split, count in ("train", 3), ("test", 1):
        flags = argv(cenra_sac, env_id="pendulums:Pendulums", split=split, run_dir=split, total_timesteps=1600)
        done = complete(cenra_sac.__file__, *flags)
        assert done.returncode == 0, done.stderr
        assert len(result(split)["tasks"]) == count


@pytest.mark.parametrize(
    "env_id", mark_slow_except(["ml10-sparse", "mujococar", "2dmaze", "3dpickup", "CartPole-v1"], "2dmaze")
)
def test_capture_video(env_id):
    script, split = cenra_sac if env_id[0] == "m" else cenra_dqn, "train" if env_id == "CartPole-v1" else "test"
    flags = {"env_id": env_id, "split": split, "eval_episodes": 1, "action_repeat": 5 if split == "train" else 100}
    done = complete(script.__file__, *argv(script, **flags, capture_video=True, num_envs=1, total_timesteps=700))
    assert done.returncode == 0, done.stderr
    videos = [iio.imread(path, plugin="FFMPEG") for path in Path("run/videos").iterdir()]
    assert len(videos) == len(result("run")["tasks"])
    assert all(len(video) > 1 and video[0].std() > 10 for video in videos)
