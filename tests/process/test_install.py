"""The package as a user installs it, away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import cenra_sac

import pytest
from helpers import ROOT, argv, result


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_the_installed_commands_run(source, tmp_path):
    shutil.copytree(
        ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "tests", "results")
    )
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "./source")
        [package] = Path().glob("cenra-*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
            run("git", *words.split(), cwd="source")
        package = f"git+{(tmp_path / 'source').as_uri()}"

    # A new environment borrows this one's dependencies, but not its .pth files, which lead to the checkout.
    venv.create("env")
    [packages] = Path("env").glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    options = "--no-deps", "--no-build-isolation", "--ignore-installed"
    run("env/bin/python", "-m", "pip", "install", *options, package)
    shutil.rmtree("source")
    clean = {"env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    assert str(packages) in run("env/bin/python", "-c", "import cenra_envs; print(cenra_envs.__file__)", **clean)
    for name in ("cenra_envs/car.xml", "cenra_utils/report/paper.toml", "cenra_utils/pretrained/ml10.pt"):
        assert (packages / name).exists()

    commands = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    scripts = [path for path in [*ROOT.glob("*.py"), *ROOT.glob("baselines/*.py")] if "__main__" in path.read_text()]
    assert len(scripts) == 16 and {path.stem.replace("_", "-") for path in scripts} <= commands.keys()
    helping = f"""
import sys
from importlib.metadata import entry_points
sys.argv = ["command", "--help"]
for name in {list(commands)}:
    try:
        entry_points(group="console_scripts")[name].load()()
    except SystemExit as exit:
        assert not exit.code
"""
    assert all(Path("env/bin", name).exists() for name in commands)
    assert run("env/bin/python", "-c", helping, **clean).count("usage:") == len(commands)
    run("env/bin/cenra-sac", *argv(cenra_sac, env_id="ml10-sparse", num_envs=1, eval_episodes=1), **clean)
    assert len(result("run")["tasks"]) == 10 and Path("run/cenra_sac.py").exists()
    if source == "wheel":  # away from any checkout, a sweep finds the installed script
        run("env/bin/cenra-sweep", "--like", "run", "--out", "again", **clean)
        assert result("again/run")["tasks"] == result("run")["tasks"]
