import runpy
import shutil
from pathlib import Path

import sac_baseline
from cenra_utils.run import manifest

import pytest
from helpers import ROOT

TOOL = runpy.run_path(str(ROOT / "tools" / "manifest.py"))
MINIMIZE = """
def minimize(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def _forget_verified_code(monkeypatch):
    monkeypatch.setattr(manifest, "SHIPPED_CODE", set())


def load_source(source):
    Path("mine.py").write_text(source)
    namespace = {"Tensor": sac_baseline.Tensor, "torch": sac_baseline.torch}
    exec(compile(source, str(Path("mine.py").resolve()), "exec"), namespace)
    return namespace


def test_manifest_is_up_to_date():
    assert manifest.MANIFEST_PATH.read_text() == TOOL["build_manifest"](ROOT), "run python tools/manifest.py"


def test_tool_rewrites_the_manifest_only_for_an_edited_function():
    Path("cenra_utils/run").mkdir(parents=True)
    script = Path(shutil.copy(sac_baseline.__file__, "."))
    assert TOOL["update_manifest"](Path())
    script.write_text("# A comment.\nCONSTANT = 1\n" + script.read_text())
    Path("cenra_utils/report.py").write_text("def report(): pass")
    assert not TOOL["update_manifest"](Path())
    script.write_text(script.read_text().replace("optimizer.step()", "pass"))
    assert TOOL["update_manifest"](Path())


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "\n", True),
        ("step()", "step(  # a comment\n)", True),
        ("[0]", "[-1]", False),
        ("None:", "None:\n    1", False),
    ],
)
def test_only_the_syntax_tree_decides_whether_code_is_shipped(old, new, expected):
    assert manifest.is_shipped(load_source(MINIMIZE.replace(old, new, 1))["minimize"].__code__) == expected


def test_code_that_its_file_no_longer_defines_is_not_shipped():
    edited = load_source(MINIMIZE.replace("[0]", "[-1]"))["minimize"]
    Path("mine.py").write_text(MINIMIZE)
    assert not manifest.is_shipped(edited.__code__)


def test_verified_code_stays_shipped_when_its_file_is_edited():
    code = load_source(MINIMIZE)["minimize"].__code__
    assert manifest.is_shipped(code)
    Path("mine.py").write_text("def (")
    assert manifest.is_shipped(code)


def test_edited_lambda_is_not_shipped_for_sharing_a_line_with_a_shipped_one():
    assert manifest.is_shipped(load_source("f = lambda w: w.similarity")["f"].__code__)
    assert not manifest.is_shipped(load_source("f = [lambda w: w.similarity, lambda w: w.other]")["f"][1].__code__)
