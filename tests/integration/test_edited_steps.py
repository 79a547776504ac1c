"""Any edit gives the eager result, bit for bit. The steps that it does not affect are still replayed."""

import dataclasses
import functools
import itertools
import random
import sys
import threading
from pathlib import Path

import cenra_dqn
import cenra_sac
import sac_baseline
from cenra_baselines import mcal_sac
from cenra_utils.run import Run, execution, manifest

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from helpers import assert_same_run, checkpoint, copy_of, differences, interrupt, mark_slow_except, metrics, train
from replaying import each_device, replay_without_compiling
from torch import nn

FLAGS = {"total_timesteps": 128, "learning_starts": 16}  # 16 iterations
DQN_FLAGS = FLAGS | {"reward_agent": "none"}
CHANGE_ITERATION = 10  # the updates have been replayed by then
UPDATE = "update_policy_agents"
ARGS_LINE = "# --- Run flags\n"
STEP_LINE = "            if not has_reward_agent:\n"
LOOP_LINE = "        for i in run.iterations():\n"
IMPORTS = "import collections, itertools, random, types\nimport numpy as np\nimport toys\n"


@pytest.fixture(autouse=True)
def replay_counts(monkeypatch):
    return replay_without_compiling(monkeypatch)


@pytest.fixture(scope="module")
def unedited_runs():
    """Run directories, by script and device."""
    return {}


@pytest.fixture
def assert_edit_takes_effect(unedited_runs, cuda):
    def train_unedited(script, flags):
        if (script, cuda) not in unedited_runs:
            unedited_runs[script, cuda] = train(script, run_dir="unedited", cuda=cuda, **flags).resolve()
        return unedited_runs[script, cuda]

    def check(script, flags, train_edited):
        unedited = train_unedited(script, flags)
        eager = train_edited(run_dir="eager", cuda=cuda, **flags)
        assert metrics(unedited, timeless=True) != metrics(eager, timeless=True)
        assert_same_run(eager, train_edited(compile="always", cuda=cuda, **flags))

    return check


def train_edited_copy(definition, factor, change, **flags):
    """Multiplies the policy's reward by `factor`, and runs `change` in the loop from CHANGE_ITERATION on."""
    script = copy_of(
        cenra_dqn,
        "mine.py",
        (ARGS_LINE, f"{IMPORTS}{definition}\n{ARGS_LINE}"),
        (STEP_LINE, f"            batch = batch._replace(reward=batch.reward * ({factor}))\n{STEP_LINE}"),
        (LOOP_LINE, f"{LOOP_LINE}            if i >= {CHANGE_ITERATION}: {change}\n"),
    )
    return train(script, **flags)


# A definition at the top of the file, a factor in the update, and a statement in the loop.
STATE_EDITS = {
    "helper": ("def get_sign(run): return 1 if run.progress < 0.6 else -1", "get_sign(run)", "pass"),
    "dictionary": ("STATE = {'sign': 1}", "STATE['sign']", "STATE['sign'] = -1"),
    "namespace": ("STATE = types.SimpleNamespace(sign=1)", "STATE.sign", "STATE.sign = -1"),
    "private-global": ("_sign = 1", "_sign", "globals()['_sign'] = -1"),
    "other-module": ("toys.SIGN = 1", "toys.SIGN", "toys.SIGN = -1"),
    "class-attribute": ("class State: sign = 1", "State.sign", "State.sign = -1"),
    "array": ("STATE = np.ones(1)", "float(STATE[0])", "STATE[0] = -1"),
    "deque": ("STATE = collections.deque([1])", "STATE[-1]", "STATE.append(-1)"),
    "empty-dictionary": ("STATE = {}", "STATE.get('sign', 1)", "STATE['sign'] = -1"),
    "tolist": ("STATE = torch.ones(1)", "STATE.tolist()[0]", "STATE.fill_(-1)"),
    "numpy": ("STATE = torch.ones(1)", "float(STATE.numpy()[0])", "STATE.fill_(-1)"),
}
FLOAT_ARGUMENTS = ["(1 - run.progress, True)", "1 - run.progress", "weight=1 - run.progress"]
OTHER_EDITS = {
    "count": ("STATE = itertools.count()", "1 if next(STATE) < 8 else -1", "pass"),
    "numpy-generator": ("STATE = np.random.default_rng(0)", "STATE.random()", "pass"),
    "python-generator": ("STATE = random.Random(0)", "STATE.random()", "pass"),
    "global-generators": ("", "random.sample(range(9), 1)[0] * np.random.rand()", "pass"),
    "clamp-then-index": ("", "batch.reward[(batch.action[:, 0] + 99).clamp_(max=1)]", "pass"),
    "item": ("", "batch.obs.mean().item()", "pass"),
}


@each_device
@pytest.mark.parametrize(
    "name", mark_slow_except(STATE_EDITS | OTHER_EDITS, "helper", "array", "count", "clamp-then-index")
)
def test_edited_update_runs_eagerly(name, assert_edit_takes_effect, replay_counts, capsys):
    edit = (STATE_EDITS | OTHER_EDITS)[name]
    assert_edit_takes_effect(cenra_dqn, DQN_FLAGS, lambda **flags: train_edited_copy(*edit, **flags))
    [line] = [line for line in capsys.readouterr().err.splitlines() if "runs eagerly" in line]
    assert f"{UPDATE} runs eagerly, because train.<locals>.{UPDATE} ({Path('mine.py').resolve()}:" in line
    assert replay_counts.keys() == {"act", "store"}


@pytest.mark.slow
@pytest.mark.parametrize("cuda", [False])
@pytest.mark.parametrize("name", [name for name in STATE_EDITS if name != "helper"])  # Run.progress is never listed
def test_guard_follows_an_edit_that_was_added_to_the_manifest(name, assert_edit_takes_effect, monkeypatch, capsys):
    @functools.cache
    def read_manifest():
        return {digest for *_, digest in manifest.digest_functions(Path("mine.py").read_text())} | shipped_digests

    shipped_digests = manifest.read_manifest()
    monkeypatch.setattr(manifest, "read_manifest", read_manifest)
    monkeypatch.setattr(manifest, "SHIPPED_CODE", set())
    monkeypatch.setattr(manifest, "find_shipped_code", functools.cache(manifest.find_shipped_code.__wrapped__))
    assert_edit_takes_effect(cenra_dqn, DQN_FLAGS, lambda **flags: train_edited_copy(*STATE_EDITS[name], **flags))
    errors = capsys.readouterr().err
    assert f"{UPDATE} runs eagerly" in errors
    assert "edited or new code" not in errors


@each_device
@pytest.mark.parametrize("argument", mark_slow_except(FLOAT_ARGUMENTS, FLOAT_ARGUMENTS[0]))
def test_float_argument_keeps_an_update_eager(argument, assert_edit_takes_effect, capsys):
    call = "update_policy_agents(*agents.get_update_flags(update)"
    edits = [
        ("(*update_flags: bool)", "(update_flags, weight)"),
        (STEP_LINE, f"            batch.reward.mul_(weight[0] if isinstance(weight, tuple) else weight)\n{STEP_LINE}"),
        (call, f"{call.replace('*', '')}, {argument}"),
    ]
    assert_edit_takes_effect(cenra_dqn, DQN_FLAGS, lambda **flags: train(copy_of(cenra_dqn, "a.py", *edits), **flags))
    assert capsys.readouterr().err.count(f"{UPDATE} runs eagerly, because it takes an argument") == 1
    assert [key for key in checkpoint("run")["calls"] if UPDATE in key] == [UPDATE]


def add_callback(monkeypatch, callback):
    """Calls `callback(run, iteration)` before each iteration."""
    iterations = Run.iterations

    def iterate(run):
        for iteration in iterations(run):
            callback(run, iteration)
            yield iteration

    monkeypatch.setattr(Run, "iterations", iterate)


def assign_in_thread(agents, _patch):
    thread = threading.Thread(target=setattr, args=(agents.args, "gamma", 0.5))
    thread.start()
    thread.join()


def get_weight(agents):
    return agents.critics.net.layers[0].weight


def negate_output(_module, _inputs, output):
    return -output


def add_global_hook(_agents, patch):
    handle = nn.modules.module.register_module_forward_hook(negate_output)
    patch.setitem(handle.hooks_dict_ref(), -1, handle.hooks_dict_ref().pop(handle.id))  # which `patch` removes


def skip_soft_update(target, online, tau):
    pass


def freeze_weight(agents, _patch):
    agents.critic_optimizer.param_groups[0]["params"].pop(0).requires_grad_(False)
    agents.critic_optimizer.state.pop(get_weight(agents))


CHANGES = {
    "flag": lambda agents, _: setattr(agents.args, "tau", 0.5),
    "thread": assign_in_thread,
    "constant": lambda _, patch: patch.setattr(sac_baseline, "LOG_STD_MAX", 0),
    "learning-rate": lambda agents, _: agents.critic_optimizer.param_groups[0].update(lr=0.1),
    "scheduler": lambda agents, _: torch.optim.lr_scheduler.ConstantLR(agents.critic_optimizer, 0.1),
    "optimizer-reset": lambda agents, _: agents.critic_optimizer.state.clear(),
    "frozen-weight": freeze_weight,
    "parameter-data": lambda agents, _: setattr(get_weight(agents), "data", get_weight(agents).data / 2),
    "tensor-hook": lambda agents, _: get_weight(agents).register_hook(torch.neg),
    "forward-hook": lambda agents, _: agents.critics.register_forward_hook(negate_output),
    "global-hook": add_global_hook,
    "instance-method": lambda agents, _: setattr(agents.critics.net, "get_hidden", agents.targets.net.get_hidden),
    "class-method": lambda _, patch: patch.setattr(sac_baseline.Critics, "__call__", lambda m, *x: -m.forward(*x)),
    "helper": lambda _, patch: patch.setattr(sac_baseline, "soft_update", skip_soft_update),
    "reloaded-code": lambda _, patch: patch.setattr(sac_baseline.soft_update, "__code__", skip_soft_update.__code__),
    "library-function": lambda _, patch: patch.setattr(F, "relu", F.elu),
}
FAST_CHANGES = ["thread", "constant", "learning-rate", "optimizer-reset", "tensor-hook", "forward-hook", "class-method"]


@each_device
@pytest.mark.parametrize("name", mark_slow_except(CHANGES, *FAST_CHANGES))
def test_change_during_replay_takes_effect(name, assert_edit_takes_effect, replay_counts, monkeypatch, capsys):
    def train_with_change(**flags):
        def change_once(run, iteration):
            if iteration == CHANGE_ITERATION:
                CHANGES[name](run.executor.modules["agents"], patch)

        with monkeypatch.context() as patch:
            add_callback(patch, change_once)
            return train(sac_baseline, **flags)

    assert_edit_takes_effect(sac_baseline, FLAGS, train_with_change)
    assert capsys.readouterr().err.count(f"{UPDATE} runs eagerly") == 1
    assert replay_counts[UPDATE] > 0


@each_device
def test_edited_loop_reads_the_last_gradients_and_keeps_earlier_ones(cuda, replay_counts):
    anchor = "        store(obs, action, run.envs.receive())\n"
    logging = """
        if (gradient := agents.critics.net.head.weight.grad) is not None:
            GRADIENTS.append(gradient)
            run.metrics["gradient_norms"] = sum(gradient.norm() for gradient in GRADIENTS)
"""
    edits = [(ARGS_LINE, f"GRADIENTS = []\n{ARGS_LINE}"), (anchor, anchor + logging)]
    eager = train(copy_of(sac_baseline, "mine.py", *edits), run_dir="eager", cuda=cuda)
    assert_same_run(eager, train(copy_of(sac_baseline, "mine.py", *edits), compile="always", cuda=cuda))
    assert len({line.get("gradient_norms") for line in metrics("run")}) > 20
    assert replay_counts[UPDATE] > 20


def test_copy_with_other_comments_defaults_and_constants_is_replayed(replay_counts, capsys):
    edits = [
        (ARGS_LINE, f"# A comment.\n\n\n{ARGS_LINE}"),
        ("EXPECTILE = 0.8", "EXPECTILE = 0.6"),
        ("n_step: PositiveInt = 3", "new_flag: int = 0\n    n_step: PositiveInt = 2"),
        ("    optimizer.zero_grad()\n", '    """A docstring."""\n    optimizer.zero_grad(  # a comment\n    )\n'),
    ]
    script = copy_of(cenra_sac, "renamed.py", *edits)
    assert_same_run(train(script, run_dir="eager", **FLAGS), train(script, compile="always", **FLAGS))
    assert "runs eagerly" not in capsys.readouterr().err
    assert len(replay_counts) == 4


def test_edited_backbone_under_an_unedited_baseline_runs_eagerly(monkeypatch, capsys):
    def train_on_edited_backbone(**flags):
        line = "    optimizer.step()\n"
        edits = [
            (ARGS_LINE, f"CALLS = []\n{ARGS_LINE}"),
            (line, f"    CALLS.append(1)\n    if len(CALLS) < 20:\n    {line}"),
        ]
        backbone = copy_of(sac_baseline, "sac_baseline.py", *edits)
        monkeypatch.setitem(sys.modules, "sac_baseline", backbone)
        return train(copy_of(mcal_sac, "mcal_sac.py"), **FLAGS, **flags)

    assert not differences(train_on_edited_backbone(run_dir="eager"), train_on_edited_backbone(compile="always"))
    assert f"{UPDATE} runs eagerly, because minimize (" in capsys.readouterr().err


def test_suite_with_stateful_features_leaves_the_updates_replayed(replay_counts, monkeypatch, capsys):
    class Drifting(toys.Line):
        def features(self, obs):
            self.call_count = getattr(self, "call_count", 0) + 1
            return super().features(obs) + self.call_count / 100

    monkeypatch.setattr(toys, "Drifting", Drifting, raising=False)
    flags = FLAGS | {"env_id": "toys:Drifting"}
    assert not differences(
        train(sac_baseline, run_dir="eager", **flags), train(sac_baseline, compile="always", **flags)
    )
    assert capsys.readouterr().err.count("Drifting.features (") == 2
    assert replay_counts.keys() == {UPDATE}


def test_args_subclass_with_a_property_runs_eagerly(monkeypatch, capsys):
    @dataclasses.dataclass
    class Args(sac_baseline.Args):
        pass

    def train_with_property(**flags):
        def add_property(_run, iteration):
            if iteration == 0:
                patch.setattr(Args, "tau", property(lambda _: next(counter) / 20), raising=False)

        counter = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(sac_baseline, "Args", Args)
            add_callback(patch, add_property)
            return train(sac_baseline, **FLAGS, **flags)

    assert not differences(train_with_property(run_dir="eager"), train_with_property(compile="always"))
    assert f"{UPDATE} runs eagerly, because test_args_subclass" in capsys.readouterr().err


@pytest.mark.parametrize("make_value", [np.array, torch.tensor], ids=["array", "tensor"])
def test_mutable_constant_is_followed(make_value, monkeypatch):
    def train_with_mutable_constant(**flags):
        with monkeypatch.context() as patch:
            patch.setattr(sac_baseline, "LOG_STD_MAX", make_value(2.0))
            add_callback(patch, lambda *_: sac_baseline.LOG_STD_MAX.__isub__(0.1))
            return train(sac_baseline, **FLAGS, **flags)

    assert not differences(train_with_mutable_constant(run_dir="eager"), train_with_mutable_constant(compile="always"))


def test_learning_rate_in_a_tensor_is_scheduled_without_leaving_the_replay(monkeypatch, capsys):
    def halve_learning_rate(run, iteration):
        [group] = run.executor.modules["agents"].critic_optimizer.param_groups
        if iteration == 0:
            group["lr"] = torch.tensor(0.1)
        group["lr"].mul_(0.5)

    add_callback(monkeypatch, halve_learning_rate)
    assert_same_run(train(sac_baseline, run_dir="eager", **FLAGS), train(sac_baseline, compile="always", **FLAGS))
    assert "runs eagerly" not in capsys.readouterr().err


def test_value_that_keeps_changing_without_effect_ends_the_dry_runs(monkeypatch, capsys):
    monkeypatch.setattr(execution, "MAX_GUARD_RENEWALS", 2)
    add_callback(monkeypatch, lambda run, _: setattr(run.args, "tau", 0.01 + 0 * random.random()))
    train(sac_baseline, compile="always", **FLAGS)
    assert f"{UPDATE} runs eagerly, because the Python values that it reads keep changing" in capsys.readouterr().err


def test_step_that_fell_back_stays_eager_after_resuming(replay_counts, monkeypatch, capsys):
    add_callback(monkeypatch, lambda run, iteration: iteration == CHANGE_ITERATION and setattr(run.args, "tau", 0.5))
    interrupt(sac_baseline, CHANGE_ITERATION + 1, monkeypatch, compile="always", **FLAGS)
    replay_counts.clear()
    train(sac_baseline, compile="always", **FLAGS)
    assert f"{UPDATE} runs eagerly, because it did so before the checkpoint" in capsys.readouterr().err
    assert replay_counts.keys() == {"act", "store"}


@each_device
@pytest.mark.parametrize("compile_flag", ["never", "always"])
def test_print_in_a_loss_runs_in_each_update(compile_flag, cuda, capsys):
    line = "        delta = self.args.huber_delta\n"
    script = copy_of(
        sac_baseline, "mine.py", (line, f"{line}        print('is compiling:', torch.compiler.is_compiling())\n")
    )
    train(script, compile=compile_flag, cuda=cuda, **FLAGS)
    assert capsys.readouterr().out.count("is compiling: False") == 14
