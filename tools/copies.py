"""Keeps the training scripts' deliberate copies identical. `python tools/copies.py` repairs any that have drifted.

A line `# --- Title` begins a section, which runs to the next such line. Sections with one title are copies of each
other, and the first of `SCRIPTS` that has the title owns it: edit it there.
"""

import re
from pathlib import Path

SCRIPTS = ("cenra_sac.py", "cenra_dqn.py", "relara_baseline.py", "sac_baseline.py", "baselines/dqn_backbone.py")
HEADING = re.compile(r"^(?=# --- )", re.MULTILINE)


def get_scripts(root: Path) -> list[Path]:
    return [root / name for name in SCRIPTS if (root / name).exists()]


def find_repairs(root: Path) -> dict[Path, str]:
    """The right text of each script in which a copy differs from its original."""
    originals: dict[str, str] = {}
    repaired = {}
    for path in get_scripts(root):
        text, *sections = HEADING.split(path.read_text())
        for section in sections:
            body = section.rstrip()  # the blank lines after it depend on what follows
            text += originals.setdefault(body.partition("\n")[0], body) + section[len(body) :]
        if text != path.read_text():
            repaired[path] = text
    return repaired


if __name__ == "__main__":
    for path, text in find_repairs(Path(__file__).parents[1]).items():
        path.write_text(text)
        print(f"repaired {path.name}")
