"""What importing and running does to a new Python process."""

import os
import resource
import shutil
import signal
from pathlib import Path

import cenra_sac

import pytest
from helpers import ROOT, argv, checkpoint, complete, launch, wait_for
from replaying import needs_gpu

IMPORT_CHECK = """
import importlib, logging, os, pkgutil, random, signal, sys, warnings

def find_importing_module():
    frame = sys._getframe(1)
    while frame := frame.f_back:
        if frame.f_code.co_name == "<module>":
            return frame.f_globals["__name__"]

def check_event(event, args):
    if event in ("os.putenv", "os.unsetenv", "os.chdir", "filter") and find_importing_module().startswith("cenra"):
        print("changed:", event, args)

def get_state():
    handlers = [signal.getsignal(number) for number in signal.Signals]
    settings = torch.get_num_threads(), torch.get_default_dtype(), torch.backends.mkldnn.matmul.fp32_precision
    generators = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    hooks = sys.excepthook, sys.getprofile(), [*sys.path], [*logging.root.handlers]
    return {"handlers": handlers, "settings": settings, "generators": generators, "hooks": hooks}

def watch_filters(add_filter):
    return lambda *args, **kwargs: check_event("filter", args) or add_filter(*args, **kwargs)

warnings.filterwarnings = watch_filters(warnings.filterwarnings)
warnings.simplefilter = watch_filters(warnings.simplefilter)
sys.addaudithook(check_event)
import gymnasium, numpy, torch
expected = get_state()
for package in map(importlib.import_module, ["cenra_envs", "cenra_utils"]):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith(("__main__", "dashboard")):  # wandb_workspaces draws from `random` as it loads
            importlib.import_module(module.name)
print("changed:", [name for name, value in get_state().items() if value != expected[name]])
print("registered:", "cenra/reach-sparse-v0" in gymnasium.registry)
"""


@pytest.fixture(autouse=True)
def _unset_spin_count(monkeypatch):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)  # importing a script has set it in this process


def test_importing_the_packages_changes_only_the_gymnasium_registry():
    """A change to the environment or the warnings filters is attributed to the module whose import makes it."""
    process = complete("-c", IMPORT_CHECK)
    assert process.stdout == "changed: []\nregistered: True\n", process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("script", ["cenra_sac", "cenra_baselines.paco_dqn"])
def test_idle_threads_spin_briefly_in_a_script(script):
    assert "GOMP_SPINCOUNT = '10000'" in complete("-c", f"import {script}", env={"OMP_DISPLAY_ENV": "VERBOSE"}).stderr


def test_ctrl_c_during_the_imports_ends_in_one_line():
    Path("torch.py").write_text("import time\nopen('importing', 'w').close()\ntime.sleep(60)")
    process = launch(shutil.copy(cenra_sac.__file__, "."))
    wait_for(Path("importing").exists)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60) == ("", "interrupted\n")


@pytest.mark.slow
def test_buffers_beyond_the_address_space_limit_are_refused():
    def limit_address_space():
        resource.setrlimit(resource.RLIMIT_AS, (8 * 10**9, 8 * 10**9))

    flags = argv(cenra_sac, buffer_size=6e7, total_timesteps=6e7)
    process = complete(cenra_sac.__file__, *flags, preexec_fn=limit_address_space)
    assert process.returncode == 1
    assert "lower --buffer-size" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.slow
def test_trial_without_a_compiler_falls_back():
    """The real compiler stack, for the CPU."""
    code = "from cenra_utils.run.graphs import *; print(*select_mode(torch.device('cpu'), (GraphMode(True, False),)))"
    process = complete("-c", code, env={"CXX": "absent", "TORCHINDUCTOR_CACHE_DIR": os.getcwd()})
    assert process.stdout.startswith("None compiled losses failed a trial ("), process.stderr


def train_in_new_process(total_timesteps):
    """Imports the packages from the working directory, if they are there, and interprets the traces."""
    code = f"""
import cenra_sac, helpers, pytest, replaying
counts = replaying.replay_without_compiling(pytest.MonkeyPatch())
helpers.train(cenra_sac, compile="always", total_timesteps={total_timesteps})
print(dict(counts))
"""
    process = complete("-c", code)
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.slow
def test_resumed_process_replays_each_step_from_its_first_call():
    train_in_new_process(160)
    process = train_in_new_process(240)
    assert "runs eagerly" not in process.stderr
    assert "'act': 10" in process.stdout
    assert "'update_policy_agents': 10" in process.stdout


@pytest.mark.slow
def test_package_that_is_edited_in_place_runs_eagerly():
    path = Path(shutil.copytree(ROOT / "cenra_envs", "cenra_envs"), "outside.py")
    path.write_text(path.read_text().replace("return torch.asinh(", "return np.random.rand() * torch.asinh("))
    process = train_in_new_process(160)
    assert f"act runs eagerly, because GymSuite.scaled ({path.resolve()}:" in process.stderr
    assert checkpoint("run")["calls"]["act"] < 0


@pytest.mark.gpu
@needs_gpu
def test_no_cuda_opens_no_gpu_and_leaves_it_usable():
    code = f"""
import cenra_sac, torch
cenra_sac.train(cenra_sac.parse(cenra_sac.Args, {argv(cenra_sac)}))
print(torch.cuda.is_initialized(), torch._C._cuda_hasPrimaryContext(0), torch.ones(1, device="cuda").item())
"""
    process = complete("-c", code)
    assert process.stdout.endswith("False False 1.0\n"), process.stderr
