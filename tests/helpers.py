"""Ways to run the scripts, in this process or as a user does."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import cenra_dqn
import cenra_sac
import relara_baseline
import sac_baseline
from cenra_baselines import (
    dqn_backbone,
    graph_dqn,
    graph_sac,
    mcal_dqn,
    mcal_sac,
    mtsac,
    paco_dqn,
    paco_sac,
    picor_dqn,
    picor_sac,
    softmodule_dqn,
    softmodule_sac,
)
from cenra_envs import load_suite
from cenra_envs.processes import forking
from cenra_utils.run import Run, parse

import pytest
import torch
from torch.utils._pytree import tree_flatten_with_path


def mark_slow_except(cases, *default_cases):
    """Parameters of which only `default_cases` run without `tools/check --slow`."""
    assert all(case in cases for case in default_cases)
    return [
        case
        if case in default_cases
        else pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow)
        for case in cases
    ]


ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/released"
SHARING = [graph_sac, mcal_sac, mtsac, paco_sac, picor_sac, softmodule_sac]
DISCRETE = [graph_dqn, mcal_dqn, paco_dqn, picor_dqn, softmodule_dqn]
SCRIPTS = [cenra_sac, cenra_dqn, relara_baseline, sac_baseline, *SHARING, *DISCRETE]
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
# The other scripts import one of these loops.
each_loop = pytest.mark.parametrize("script", [*SCRIPTS[:4], picor_sac, graph_dqn], ids=lambda script: script.__name__)
each_backbone = pytest.mark.parametrize("script", SCRIPTS[:2], ids=["sac", "dqn"])
each_preset = pytest.mark.parametrize("preset", ["default", "paper"])
# The paper preset changes only code that the sharing methods import from the backbone, so they skip it.
each_method = pytest.mark.parametrize(
    ("script", "preset"),
    mark_slow_except(
        [*((script, "default") for script in SCRIPTS), *((script, "paper") for script in SCRIPTS[:4])],
        *((script, "default") for script in (*SCRIPTS[:4], picor_dqn)),
        (cenra_sac, "paper"),
    ),
    ids=lambda value: getattr(value, "__name__", value),
)


def get_backbone(script):
    """The module that defines the script's buffers and batches."""
    if hasattr(script, "EpisodeIndex"):
        return script
    return dqn_backbone if script.__name__.endswith("dqn") else sac_baseline


def toy(script, *names):
    """The --env-id of toy tasks, or of a toy suite, with the script's kind of actions."""
    suffix = "Discrete" if hasattr(script.Args, "double_q") else ""
    return ",".join(f"toys:{name}{suffix}" + ("" if name in ("Line", "Clocks") else "-v0") for name in names)


def small_flags(script, **flags):
    """Flags for a run of a second or so. A value of None leaves the script's default."""
    small = {"env_id": toy(script, "Line"), "total_timesteps": 240, "learning_starts": 40, "run_dir": "run"}
    small |= {"hidden_size": 16, "batch_size": 8, "eval_episodes": 3, "updates_per_step": 1, "num_threads": 1}
    small |= {"reward_learning_starts": 20, "reward_batch_size": 16, "round_decisions": 4, "cuda": False}
    small |= {"eval_every": 0, "compile": "never"}  # some runs are endless, and would wait for a compiler
    known = {name: value for name, value in small.items() if hasattr(script.Args, name)}
    return {name: value for name, value in (known | flags).items() if value is not None}


def argv(script, **flags):
    words = []
    for name, value in small_flags(script, **flags).items():
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{name.replace('_', '-')}")
        elif isinstance(value, list):
            words += [f"--{name.replace('_', '-')}", *value]
        else:
            words += [f"--{name.replace('_', '-')}", str(value)]
    return words


def default_sizes():
    sizes = ("hidden_size", "batch_size", "updates_per_step", "reward_batch_size", "round_decisions")
    return dict.fromkeys((*sizes, "learning_starts", "reward_learning_starts"))


def make_args(script, **flags):
    """Toy tasks are stepped in this process unless `num_workers` is given: forking it costs more than their run."""
    toys = flags.get("env_id", "toys:") or ""
    return script.Args(**small_flags(script, **{"num_workers": 0 if toys.startswith("toys:") else None} | flags))


def build(script, **flags):
    args = make_args(script, bfloat16=False, **flags)
    with forking(args.num_workers != 0):
        return load_suite(args.env_id, tasks=args.tasks), args


@torch.no_grad()
def set_output(mlp, value):
    mlp.head.weight.zero_()
    mlp.head.bias.copy_(torch.tensor(value))


def random_batch(script, suite, rows, **fields):
    shape = len(suite.tasks), rows
    obs = lambda: torch.randn(*shape, *suite.feature_shape)  # noqa: E731
    action = lambda: torch.randint(3, shape) if suite.discrete else torch.rand(*shape, suite.action_size)  # noqa: E731
    zeros = torch.zeros(shape)
    task = torch.arange(shape[0])[:, None].expand(shape)
    batch = get_backbone(script).Batch(obs(), action(), torch.rand(shape), obs(), action(), *[zeros] * 6, task)
    return batch._replace(**{name: torch.tensor(value).float() for name, value in fields.items()})


def transitions(script, batch, reward=None, gamma=0.9):
    reward = batch.reward if reward is None else reward
    discount = gamma * (1 - batch.terminated)
    return get_backbone(script).Transitions(
        batch.obs, batch.action, reward, discount, batch.next_obs, batch.is_success > 0
    )


def train(script, **flags):
    args = make_args(script, **flags)
    script.train(args)
    return Path(args.run_dir)


def train_as_typed(script, **flags):
    """Through the command line's parser."""
    return Path(script.train(parse(script.Args, argv(script, **flags)))["run_dir"])


def interrupt(script, iteration, monkeypatch, number=signal.SIGTERM, **flags):
    """Sends this process a real signal during an iteration."""
    iterations, run = Run.iterations, flags.get("run_dir", "run")

    def signalling(run):
        for i in iterations(run):
            if i == iteration:
                os.kill(os.getpid(), number)
            yield i

    with monkeypatch.context() as patch, pytest.raises((SystemExit, KeyboardInterrupt)) as stopped:
        patch.setattr(Run, "iterations", signalling)
        train(script, **flags)
    assert stopped.type is KeyboardInterrupt if number == signal.SIGINT else stopped.value.code == 128 + number
    assert checkpoint(run)["iteration"] == iteration + 1
    assert not Path(run, "result.json").exists()


def copy_of(script, name, *edits):
    """Saves an edited copy, and imports it anew."""
    text = Path(script.__file__).read_text()
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(name).write_text(text)
    module = sys.modules["a_copy"] = types.ModuleType("a_copy")
    module.__file__ = str(Path(name).resolve())
    exec(compile(text, module.__file__, "exec"), vars(module))
    return module


def copy_stored_run(name):
    """Copies a released run, with the runs beside it, into the current directory."""
    shutil.copytree(STORED / Path(name).parent, ".", dirs_exist_ok=True)
    return Path(Path(name).name)


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def config(folder="run"):
    return json.loads(Path(folder, "config.json").read_text())


def launch(*command, env=None, **options):
    env = os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}:{ROOT / 'tests'}"} | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True} | options
    return subprocess.Popen([sys.executable, *map(str, command)], env=env, text=True, **options)


def complete(*command, **options):
    process = launch(*command, **options)
    output, errors = process.communicate(timeout=400)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def result(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def metrics(folder, timeless=False):
    lines = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    clocks = ("charts/SPS", "wall_seconds") if timeless else ()
    return [{name: value for name, value in line.items() if name not in clocks} for line in lines]


def checkpoint(folder):
    return torch.load(Path(folder) / "checkpoint.pt", weights_only=True)


def assert_same_run(one, other):
    assert not differences(one, other)
    assert metrics(one, timeless=True) == metrics(other, timeless=True)
    assert result(one)["tasks"] == result(other)["tasks"]


def differences(one, other):
    """Where two runs' networks, optimizers, buffers, random state and environments differ in any bit."""
    states = [{key: checkpoint(run)[key] for key in ("modules", "optimizers", "rng", "envs")} for run in (one, other)]
    first, second = (dict(tree_flatten_with_path(state)[0]) for state in states)
    assert first.keys() == second.keys()
    same = lambda a, b: torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b  # noqa: E731
    return [path for path in first if not same(first[path], second[path])]
