"""Programs that AOTInductor really compiles, and their cache."""

import copy
import os
from contextlib import closing

import cenra_dqn
import cenra_sac
from cenra_utils.run import Run, program_cache, programs
from cenra_utils.run.tracing import NotReplayableError, Slot, Trace

import pytest
import torch
from helpers import assert_same_run, checkpoint, interrupt, result, train
from replaying import count_replays

pytestmark = pytest.mark.skipif(not programs.get_cxx_version(), reason="needs a C++ compiler")
NEGATION = Trace({Slot(0): (torch.float32, (3,), (1,))}, [("aten.neg.default", (Slot(0),), {}, [Slot(1)])], [Slot(1)])


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "get_cache_directory", lambda: tmp_path / "cache" / "cenra")
    return program_cache.get_cache_directory()


def test_compiled_sac_update_has_the_eager_gradients_and_resumes_exactly(cache_directory, monkeypatch):
    gradients, eager_states = [], []

    def wrap_full_update(run, function):
        """Compiles one program, the update of the critics, actors and temperatures, since each takes a minute."""
        step = run.executor.wrap(function)

        def update(*flags):
            agents = run.executor.modules["agents"]
            if all(flags) and run.path.name == "eager":
                eager_states.append(copy.deepcopy(agents.state_dict()))
            if all(flags) and run.path.name == "synchronized":  # or Adam would magnify the earlier updates' rounding
                agents.load_state_dict(eager_states[len(gradients)])
            metrics = (step if all(flags) else function)(*flags)
            if all(flags):
                named_parameters = agents.named_parameters()
                gradients.append({name: x.grad for name, x in named_parameters if not name.startswith("targets")})
            return metrics

        return update if function.__name__ == "update_policy_agents" else function

    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # skips a probe of the C++ compiler
    monkeypatch.setattr(Run, "graphed", wrap_full_update)
    replay_counts = count_replays(monkeypatch)
    flags = {"bfloat16": False, "total_timesteps": 280}
    eager = train(cenra_sac, run_dir="eager", **flags)
    eager_gradients = gradients.copy()
    gradients.clear()
    train(cenra_sac, run_dir="synchronized", compile="always", **flags)

    assert replay_counts["update_policy_agents"] == len(gradients) - programs.EAGER_CALLS >= 5
    assert all(gradient.any() for gradient in eager_gradients[-1].values())
    torch.testing.assert_close(gradients, eager_gradients, rtol=1e-4, atol=1e-6)
    compiled = train(cenra_sac, run_dir="compiled", compile="always", **flags)
    for part in ("modules", "rng"):
        torch.testing.assert_close(checkpoint(compiled)[part], checkpoint(eager)[part], rtol=1e-4, atol=1e-5)

    assert len(list(cache_directory.glob("*.program"))) == 1
    for iteration in (7, 28):  # among the eager calls, and after them
        interrupt(cenra_sac, iteration, monkeypatch, compile="always", **flags)
    assert_same_run(compiled, train(cenra_sac, compile="always", **flags))
    assert result("run")["seconds"]["compiling"] == 0


@pytest.mark.slow
def test_compiled_run_agrees_with_an_eager_one_and_resumes_exactly(cache_directory, monkeypatch):
    flags = {"env_id": "toys:Switches", "reward_agent": "none", "bfloat16": False, "total_timesteps": 200}
    eager = train(cenra_dqn, run_dir="eager", **flags)
    flags["compile"] = "always"
    compiled = train(cenra_dqn, run_dir="compiled", **flags)
    assert len(list(cache_directory.glob("*.program"))) == 3
    assert set(checkpoint(compiled)["calls"].values()) == {programs.EAGER_CALLS}
    torch.testing.assert_close(checkpoint(compiled)["modules"], checkpoint(eager)["modules"], atol=1e-4, rtol=1e-4)
    for iteration in (1, 7, 18):  # among the eager calls, and after them
        interrupt(cenra_dqn, iteration, monkeypatch, **flags)
    assert_same_run(compiled, train(cenra_dqn, **flags))
    assert result("run")["seconds"]["compiling"] == 0


def run_negation():
    """Builds and checks a small program, as a new run would. Returns whether that started a compiler."""
    with closing(programs.ProgramBuilder("", lambda: None)) as builder:
        [output] = builder.load(builder.submit(NEGATION))([torch.tensor([1.0, 2.0, 3.0])])
        assert output.tolist() == [-1, -2, -3]
        return bool(builder.jobs)


@pytest.mark.slow
def test_damaged_program_is_rebuilt(cache_directory):
    assert run_negation()
    [path] = cache_directory.glob("*.program")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
    assert run_negation()
    assert not run_negation()


@pytest.mark.slow
def test_unwritable_cache_is_bypassed(cache_directory):
    cache_directory.parent.touch()  # permissions would not stop root
    assert run_negation()


@pytest.mark.slow
def test_failed_compilation_names_its_error():
    trace = NEGATION._replace(operations=[("aten.absent.default", (Slot(0),), {}, [Slot(1)])])
    with (
        closing(programs.ProgramBuilder("", lambda: None)) as builder,
        pytest.raises(NotReplayableError, match=r"compilation failed \(AttributeError: .*absent"),
    ):
        builder.load(builder.submit(trace))


def test_signal_check_ends_the_wait_and_closing_kills_the_compiler():
    def check_signals():
        raise KeyboardInterrupt

    with closing(programs.ProgramBuilder("", check_signals)) as builder, pytest.raises(KeyboardInterrupt):
        builder.load(builder.submit(NEGATION))
    [job] = builder.jobs.values()
    assert job.process.returncode < 0
    assert not os.path.exists(builder.directory.name)
