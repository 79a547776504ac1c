"""reward_agent.pt: a reward agent with all that it takes to use it on other tasks."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from cenra_envs import Stop, Suite
from cenra_envs.catalog import bare_task
from cenra_utils import files

from torch import nn

SOURCE_COPY = "source_agent.pt"  # in a run's folder, of the agent that it started from
PRETRAINED = Path(__file__).parents[1] / "pretrained"


def inputs_of(suite: Suite) -> dict[str, Any]:
    """What must be equal for a reward agent to read a suite's states and actions as it learned to."""
    actions = suite.action_space
    return {
        "observation shape": list(suite.observation_space.shape),
        "features": "raw" if suite.raw else type(suite).features.__qualname__.partition(".")[0],
        "actions": suite.action_size if suite.discrete else [actions.low.tolist(), actions.high.tolist()],  # type: ignore[union-attr]
    }


def locate(name: str, kept: Path | None = None) -> Path:
    """The file that a flag names or, if that is gone, the copy that a run has `kept`."""
    kind, _, short = (part.strip().lower() for part in name.partition(":"))
    if kind != "pretrained":
        path = Path(name).expanduser()
        path = path / "reward_agent.pt" if path.is_dir() else path
        return kept if kept and kept.exists() and not path.exists() else path
    shipped = {path.stem: path for path in sorted(PRETRAINED.glob("*.pt"))}
    if short not in shipped:
        raise Stop(f"there is no {name}; the pretrained agents are {', '.join(shipped)}")
    return shipped[short]


def places_of(run: Path, name: str) -> list[Path]:
    """Where a stored run's flag may point. A relative path began here, in the run (a record's), or above the run."""
    return [(base / Path(name).expanduser()).resolve() for base in (Path.cwd(), run, *run.resolve().parents)]


def source_among(runs: Collection[Path], run: Path, config: dict[str, Any], flag: str) -> Path | None:
    """Which of these resolved run folders saved the agent that a run's flag names: by content, or else by path."""
    wanted, saved = (config["source_files"] or {}).get(flag), [each / "reward_agent.pt" for each in runs]
    equal = [path for path in saved if wanted and path.exists() and files.digest(path.read_bytes()) == wanted]
    named = [path for path in places_of(run, config["flags"][flag]) if path in saved and not (wanted and path.exists())]
    return next((path.parent for path in (*equal, *named)), None)


def save(path: Path, agent: nn.Module, suite: Suite, history: dict[str, Any]) -> None:
    content = {"state": agent.state_dict(), "input_scaling": suite.state_dict(), "inputs": inputs_of(suite)}
    files.write_tensors(path, content | history)


def find_seen_tasks(saved: dict[str, Any], suite: Suite) -> list[str]:
    known = {*map(bare_task, saved["trained_on"])}
    return [task for task in suite.tasks if bare_task(task) in known]


def read(path: Path, suite: Suite, held_out: bool) -> dict[str, Any]:
    """A saved agent, if it fits the suite and, where the tasks are to count as held out, has seen none of them."""
    saved = files.read_tensors(path)
    if "trained_on" not in saved:
        raise Stop(f"{path} is not a reward agent")
    for name, ours in inputs_of(suite).items():
        if saved["inputs"][name] != ours:
            raise Stop(f"{path} does not fit these tasks: its {name} is {saved['inputs'][name]} and theirs is {ours}")
    if held_out and (seen := find_seen_tasks(saved, suite)):
        raise Stop(f"{path} was trained on {', '.join(seen)}, so these tasks are not held out; choose other tasks")
    return saved


def load(state: dict[str, Any], agent: nn.Module, optional: Collection[str]) -> None:
    """`optional` names the agent's parts that only one side need have."""
    ours, part = agent.state_dict(), lambda name: name.partition(".")[0]
    one_sided = {*optional} & ({*map(part, ours)} ^ {*map(part, state)})
    state = {name: value for name, value in state.items() if part(name) not in one_sided}
    try:
        agent.load_state_dict(state | {name: value for name, value in ours.items() if part(name) in one_sided})
    except RuntimeError as error:
        detail = str(error).splitlines()[1]
        raise Stop(f"the saved reward agent has another network; give the flags of its run ({detail})") from error
