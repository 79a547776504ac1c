"""What a released version stored still opens. tests/released holds tiny runs of each format, which are never remade."""

import json
import runpy
from pathlib import Path

import cenra_sac
from cenra_baselines import graph_sac
from cenra_baselines.graph_sac import GraphArgs
from cenra_envs import load_suite
from cenra_utils import files
from cenra_utils.run.settings import get_flags

import pytest
import torch
from helpers import (
    ROOT,
    STORED,
    config,
)


def test_a_graph_run_of_format_1_keeps_its_network_sizes():
    stored = config(STORED / "format-1-whole/sac_baseline")
    own = [(name, x) for name, x in get_flags(graph_sac.Args()).items() if name in GraphArgs.__annotations__]
    stored["flags"] |= {name: x for name, x in own if name != "encoding_size"}
    Path("config.json").write_text(json.dumps(stored))
    args = graph_sac.Args(like=".")
    assert (args.widening, args.encoding_size) == (1, 50)


def test_a_released_agent_gives_the_rewards_that_it_exported():
    stored = STORED / "format-2/meta_world"
    args = cenra_sac.Args(like=stored)
    suite = load_suite(args.env_id, tasks=args.tasks)
    agent = cenra_sac.ValueRewardAgent(1, suite, args).eval()
    agent.load_state_dict(files.read_tensors(stored / "reward_agent.pt")["state"])
    obs, action = torch.rand(7, 39) / 2, torch.rand(7, 4)
    expected = torch.export.load(stored / "reward.pt2").module()(obs, action)
    torch.testing.assert_close(agent(suite.features(obs[None]), action[None]), expected)


@pytest.mark.parametrize("directory", ["format-1-whole", "format-2"])
def test_a_copy_of_a_released_script_stops_at_its_imports_with_the_error_that_the_changelog_names(directory):
    with pytest.raises(ImportError) as raised:
        runpy.run_path(str(STORED / directory / "cenra_sac/cenra_sac.py"), run_name="__main__")
    assert str(raised.value).partition(" (")[0] in " ".join((ROOT / "CHANGELOG.md").read_text().split())
    assert not list(Path().iterdir())
