import ast
import re
import shutil

from cenra_utils.run.settings import get_flags
from tools import copies

import torch
from helpers import ROOT, SCRIPTS

PACKAGE_FILES = [*ROOT.glob("cenra_envs/**/*.py"), *ROOT.glob("cenra_utils/**/*.py")]


def test_no_copy_has_drifted():
    assert not copies.find_repairs(ROOT).keys(), "run: python tools/copies.py"


def test_drift_is_found_and_repaired(tmp_path):
    for path in copies.get_scripts(ROOT)[:4]:
        shutil.copy(path, tmp_path)
    copy = tmp_path / "sac_baseline.py"
    right = copy.read_text()
    copy.write_text(right.replace("optimizer.step()", "pass"))
    assert copies.find_repairs(tmp_path) == {copy: right}


def test_every_copied_section_is_whole_classes_and_functions():
    for path in copies.get_scripts(ROOT):
        assert not re.search(r"^ +# --- ", path.read_text(), re.MULTILINE)
        for section in copies.HEADING.split(path.read_text()):
            ast.parse(section)


def test_no_script_or_package_imports_a_script():
    names = {"cenra_baselines", *(script.__name__ for script in SCRIPTS)}
    for path in [*copies.get_scripts(ROOT), *PACKAGE_FILES]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not names & {getattr(node, "module", None), *(alias.name for alias in node.names)}, path


def test_nothing_below_the_scripts_names_a_flag_of_an_algorithm():
    run_flags = "".join(
        part for part in copies.HEADING.split(copies.get_scripts(ROOT)[0].read_text()) if "Run flags" in part[:30]
    )
    names = {name for script in SCRIPTS for name in get_flags(script.Args()) if f"    {name}:" not in run_flags}
    names -= {"env_id", "total_timesteps", "num_envs", "action_repeat", "episode_steps"}  # which a run reads
    names -= {"reward_agent", "reward_agent_file", "buffer_size"}  # what it stores
    names = {name for name in names if "_" in name and not hasattr(torch, name)} | {"guide"}
    for path in (path for path in PACKAGE_FILES if path.name != "migrations.py"):
        found = names & set(re.findall(r"\w+", path.read_text().replace("-", "_").replace("__", " ")))
        assert not found, path
