"""All knowledge of earlier file formats: pure functions from one format to the next, applied when a file is read.

A migrated config.json may have these entries, which the rest of the package reads without knowing any format:

- `from_earlier_release`: the run keeps its stored settings for every flag that is not given;
- `is_migrated`: the run has not been resumed by this release;
- `implied_flags`: the values under which it was run of flags that did not exist yet, for any script that has them;
- `removed_flags`: its values of flags that no longer exist, where the user set them or today's scripts
  behave otherwise;
- `released_as`, in an entry of `scripts`: the name of the shipped script that takes the run over.

A migrated checkpoint may have `is_partial` (absent state keeps its initial value) and `optional_parts` (dropped if
the script does not attach them).
"""

import re
import statistics
from collections.abc import Callable
from typing import Any

import torch

FORMAT = 3
Content = dict[str, Any]
BUFFER_COLUMNS = "replay.storage._extra_state"


def get_kind(content: Content) -> str:
    keys = {"flags": "config", "modules": "checkpoint", "trained_on": "reward_agent", "curves": "record"}
    keys |= {"mean_success": "result"}
    return next((kind for key, kind in keys.items() if key in content), "other")


def migrate(content: Content) -> Content:
    """Returns the content of a file of any released format in today's format."""
    kind = get_kind(content)
    if kind == "record":
        parts = {name: migrate({"format": content["format"]} | content[name]) for name in ("config", "result")}
        return content | parts | {"format": FORMAT}
    for version in range(content["format"], FORMAT):
        content = MIGRATIONS[version].get(kind, dict)(content) | {"format": version + 1}
    return content


def name_released_scripts(config: Content, digests: dict[str, str]) -> list[Content]:
    return [x | {"released_as": digests[x["digest"]]} if x["digest"] in digests else x for x in config["scripts"]]


# --- Format 1 to 2
# fmt: off
FORMAT_1_SCRIPTS = {
    "64fd9266": "cenra_sac.py", "a2a96b61": "cenra_sac.py", "a2e4a096": "cenra_sac.py",
    "f366f1b5": "cenra_dqn.py", "744d5836": "cenra_dqn.py", "6bfada47": "cenra_dqn.py",
    "8e06bb55": "relara_baseline.py", "b4c27501": "sac_baseline.py", "2bb9cb8e": "graph_sac.py",
    "79d53785": "mcal_sac.py", "daccefc3": "paco_sac.py", "ac7d892b": "picor_sac.py", "fa130df4": "softmodule_sac.py",
}
FORMAT_1_IMPLIED_FLAGS = {
    "tasks": [], "eval_every": 0, "curve_episodes": 8, "input_scaling_file": None, "goal_keys": False,
    "success_share": 0.0, "relabel_share": 0.0, "n_step": 1, "n_step_waits": False, "goal_cells": False,
    "random_hold": 1, "random_chance": 0.0, "actor_updates": 1,
    "reward_frequency": 1, "reward_policy_frequency": 2, "reward_batch_size": 1,
    "guide_weight": 0.0, "guide_caution": 3.0, "guide_feats": False,
    "advice": False, "advice_share": 0.0, "advice_arc": 0.0, "advice_noise": 0.0,
    "standardize_similarity": False, "performance_offset": 0.5, "widening": 1, "encoding_size": 50,
}
# fmt: on
STANDARD_SAC_FLAGS: dict[bool, Content] = {
    True: {"backup_entropy": True, "huber_delta": None, "actor_critic": "min"},
    False: {"backup_entropy": False, "huber_delta": 5.0, "actor_critic": "mean"},
}


def migrate_config_1(config: Content) -> Content:
    flags, changed = dict(config["flags"]), list(config["changed"])
    if "standard_sac" in flags:
        flags |= STANDARD_SAC_FLAGS[flags["standard_sac"]]
        changed += [*STANDARD_SAC_FLAGS[True]] if "standard_sac" in changed else []
        flags |= {"guide_power": 2.0, "guide_inputs": "all"} if flags.get("guide_weight") else {}
    unrecorded = {"environment_code": None, "source_files": None, "source": None}
    return unrecorded | config | {"flags": flags, "changed": changed, "implied_flags": FORMAT_1_IMPLIED_FLAGS}


def add_guide_input_mask(state: Content) -> Content:
    """A continuous guide read all features. A discrete one has an encoder, and no mask."""
    weights = {name: x for name, x in state.items() if name.endswith("guide.net.net.layers.0.weight")}
    return {
        name.replace("net.layers.0.weight", "inputs"): torch.ones(x.shape[1]) for name, x in weights.items()
    } | state


def migrate_checkpoint_1(checkpoint: Content) -> Content:
    modules = dict(checkpoint["modules"])
    if "agents.log_alpha" in modules:  # SAC
        modules = add_guide_input_mask(modules)
    if "weights.outcomes" in modules:
        modules["weights.rewards"] = modules.pop("weights.outcomes")[:, 0]
    columns = modules[BUFFER_COLUMNS]
    modules[BUFFER_COLUMNS] = [*columns, *[torch.zeros_like(columns[2])] * (11 - len(columns))]
    envs = {"rules": 0} | checkpoint["envs"]
    return checkpoint | {"modules": modules, "envs": envs, "reported": checkpoint["iteration"], "is_partial": True}


def migrate_reward_agent_1(saved: Content) -> Content:
    is_discrete = isinstance(saved["inputs"]["actions"], int)
    return saved if is_discrete else saved | {"state": add_guide_input_mask(saved["state"])}


# --- Format 2 to 3
# fmt: off
FORMAT_2_SCRIPTS = {
    "d1e87fdf": "cenra_sac.py", "e6353177": "cenra_dqn.py", "f5bfd03c": "relara_baseline.py",
    "40b7c44b": "sac_baseline.py", "6353776f": "graph_sac.py", "b084215f": "graph_dqn.py",
    "f2c35767": "mcal_sac.py", "d4a8f89a": "mcal_dqn.py", "9ccbdc7d": "paco_sac.py", "f2651898": "paco_dqn.py",
    "ee7fbe18": "picor_sac.py", "ab09ff91": "picor_dqn.py", "da79b3b9": "softmodule_sac.py",
    "74904a69": "softmodule_dqn.py",
}
# fmt: on
RENAMED_FLAGS = {"cpu_compile": "compile", "guide_feats": "hindsight_bc", "actor_critic": "actor_q_reduction"}
# Each with the value that format 3 behaves as.
REMOVED_FLAGS = {"guide_power": 1.0, "guide_inputs": "portable", "goal_cells": False, "advice_arc": 0.0}
FORMAT_3_RUN_FLAGS: Content = {  # which every script has, with the values that earlier runs behaved as
    "env_kwargs": [],
    "info_goal": False,
    "grid_features": False,
    "demonstrations": None,
    "source_policy": False,
}
FORMAT_2_IMPLIED_FLAGS = {"approximate_relabel_share": 0.0, "self_imitation": 0.0, "encode_action": False}
REMOVED_STATE = ("episodes.origin", "episodes.travel", "advice.left", "advice.arc")
RENAMED_STATE = {
    r"^replay\.waiting$": "replay.is_one_step",
    r"^replay\.hits_end$": "replay.success_terminates",
    r"^episodes\.cdf$": "episodes.length_cdf",  # also a distribution over the episodes, and soon recomputed
    r"^episodes\.belief$": "episodes.success_sampling_scale",
    r"^agents\.held_action$": "agents.exploration.action",
    r"^agents\.held_for$": "agents.exploration.steps_remaining",
    r"^advice\.starting$": "advice.is_first",
    r"^advice\.advised$": "advice.is_guided",
    r"\bguide\.trust$": "guide.penalty_scale",
    r"\bguide\.net\.inputs$": "guide.net.input_mask",
}


def rename_flags(flags: Content) -> Content:
    """`standard_sac` stood for three flags, which are stored beside it."""
    return {
        RENAMED_FLAGS.get(name, name): x for name, x in flags.items() if name not in {*REMOVED_FLAGS, "standard_sac"}
    }


def rename_state(state: Content) -> Content:
    for pattern, replacement in RENAMED_STATE.items():
        state = {re.sub(pattern, replacement, name): value for name, value in state.items()}
    return state


def migrate_config_2(config: Content) -> Content:
    flags = config["flags"]
    removed = [name for name, x in REMOVED_FLAGS.items() if flags.get(name, x) != x or name in config["changed"]]
    return {name: value for name, value in config.items() if name != "first_format"} | {
        "flags": rename_flags(flags) | FORMAT_3_RUN_FLAGS,
        "implied_flags": rename_flags(config.get("implied_flags", {})) | FORMAT_2_IMPLIED_FLAGS,
        "removed_flags": {name: flags[name] for name in removed},
        "changed": sorted({RENAMED_FLAGS.get(name, name) for name in config["changed"]} - {"standard_sac"}),
        "scripts": name_released_scripts(config, FORMAT_1_SCRIPTS | FORMAT_2_SCRIPTS),
        "from_earlier_release": True,
        "is_migrated": True,
    }


def migrate_checkpoint_2(checkpoint: Content) -> Content:
    modules = rename_state({name: x for name, x in checkpoint["modules"].items() if name not in REMOVED_STATE})
    columns = modules[BUFFER_COLUMNS]
    time_count, task_count, env_count = columns[2].shape
    modules["replay.oldest_time"] = (modules["replay.storage.written"] - time_count).repeat(task_count, env_count)
    if "episodes.length_cdf" in modules:
        modules.setdefault("episodes.success_cdf", modules["episodes.length_cdf"])
    if "advice.is_first" in modules:
        modules["advice.offset_sum"] = torch.zeros(task_count, 1, columns[8].shape[-1])
        modules["advice.offset_count"] = torch.zeros(task_count, 1, 1)
    task = torch.arange(task_count)[:, None].expand_as(columns[2])
    achieved, substeps = columns[8], columns[10]
    if "suite.goals.scale" in modules:  # only the last repeat was stored; loading broadcasts it to all repeats
        substeps = torch.cat([achieved, substeps[..., None], torch.ones_like(substeps[..., None])], -1)[..., None, :]
    modules[BUFFER_COLUMNS] = [*columns[:10], substeps, task]
    # `--reward-agent none` stored untrained reward agents.
    added = {"optional_parts": ["reward_agent"], "calls": {}, "envs": checkpoint["envs"] | {"seed_bits": 32}}
    return checkpoint | {"modules": modules} | added


def migrate_reward_agent_2(saved: Content) -> Content:
    return saved | {"state": rename_state(saved["state"])}


def migrate_result_2(result: Content) -> Content:
    """A task without a success flag counted as 0 in the mean."""
    successes = [task["success"] for task in result["tasks"].values() if task["success"] is not None]
    return (
        result | {"mean_success": statistics.fmean(successes)} if 0 < len(successes) < len(result["tasks"]) else result
    )


MIGRATIONS: dict[int, dict[str, Callable[[Content], Content]]] = {
    1: {"config": migrate_config_1, "checkpoint": migrate_checkpoint_1, "reward_agent": migrate_reward_agent_1},
    2: {
        "config": migrate_config_2,
        "checkpoint": migrate_checkpoint_2,
        "reward_agent": migrate_reward_agent_2,
        "result": migrate_result_2,
    },
}
