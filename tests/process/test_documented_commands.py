"""Every Python command in the README and the manual, run as it is written but with a small budget."""

import re
import shlex
import shutil
from pathlib import Path

import cenra_sac
import sac_baseline

import pytest
from helpers import ROOT, complete, train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL_BUDGET = ["--total-timesteps", "640", "--learning-starts", "576", "--eval-episodes", "1", "--eval-every", "0"]
# It times the optional peers, and has no smaller form.
NOT_RUN = ("python benchmarks/peers.py",)


def find_blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def find_commands():
    for page in PAGES:
        for block in find_blocks("bash", page):
            for line in re.split(r"\n|&&", block.replace("\\\n", " ")):
                if line.strip().startswith("python ") and not line.strip().startswith(NOT_RUN):
                    yield " ".join(line.split())


COMMANDS = list(dict.fromkeys(find_commands()))


def prepare_inputs(command):
    """Creates the files that the command names, as the pages describe them."""
    if "RUN_DIR" in command:
        train(cenra_sac, env_id="ml10-sparse", tasks=["reach"], run_dir="RUN_DIR", eval_episodes=1)
    if "cenra_utils.report" in command:
        train(sac_baseline, run_dir="runs/results/run")
    if "--like results/records" in command:
        train(sac_baseline, env_id="Pendulum-v1", run_dir="results/records/run")
    if "pendulums:" in command:
        Path("pendulums.py").write_text(find_blocks("python", ROOT / "docs/own-tasks.md")[0])
    if "--demonstrations" in command:
        exec(find_blocks("python", ROOT / "docs/demonstrations.md")[0], {})
    shutil.copy(sac_baseline.__file__, "my_copy.py")


def shorten(words):
    """One seed, two tasks of a sequence, and a small budget for whatever trains."""
    text = re.sub(r"--seeds( \d+)+", "--seeds 1", shlex.join(words)).replace(
        "--sequence", "--sequence --tasks push hammer"
    )
    words = shlex.split(text)
    if words[:2] == ["-m", "cenra_utils.sweep"]:
        return [*words, *["--"] * ("--" not in words), *SMALL_BUDGET]
    return words if words[0] == "-m" else [*words, *SMALL_BUDGET]


def test_the_commands_are_found_and_name_files_that_exist():
    assert "python cenra_sac.py --env-id ml10-sparse" in COMMANDS and len(COMMANDS) > 12
    assert all((ROOT / name).exists() for command in COMMANDS for name in re.findall(r"^python (\S+\.py)", command))


@pytest.mark.slow
@pytest.mark.parametrize("command", [command for command in COMMANDS if "dashboard" not in command])
def test_a_documented_command_runs(command):
    """The dashboard's command is run against a local server in test_tracking.py."""
    prepare_inputs(command)
    words = [
        str(ROOT / word) if word.endswith(".py") and (ROOT / word).exists() else word
        for word in shorten(shlex.split(command)[1:])
    ]
    done = complete(*words)
    assert done.returncode == 0, done.stderr
