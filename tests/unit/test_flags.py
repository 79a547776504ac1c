"""Defaults, presets, the ways in which flags are typed, and one clear line for each mistake."""

import dataclasses
from dataclasses import dataclass, field

import cenra_dqn
import cenra_sac
from cenra_envs import Stop
from cenra_envs.catalog import SUITES
from cenra_utils import cli
from cenra_utils.run.settings import get_flags, to_json_values

import pytest
from helpers import SCRIPTS, each_script
from hypothesis import given
from hypothesis import strategies as st


def parse(line, script=cenra_sac):
    return cli.parse(script.Args, line.split())


def test_a_flag_beats_the_preset_which_beats_the_suite():
    assert parse("--env-id mujococar").action_repeat == 5
    assert parse("--env-id mujococar --preset paper").action_repeat == 1
    assert parse("--action-repeat 4 --env_id=MujocoCar --preset Paper").action_repeat == 4
    assert parse("--total_timesteps 3e5 --no-hindsight --episode-steps none") == cenra_sac.Args(
        exp_name="cenra_sac", total_timesteps=300_000, hindsight=False, episode_steps=None
    )


def test_python_gets_the_settings_of_the_command_line():
    args = cenra_sac.Args(env_id="mujococar", preset="paper")
    assert args == parse("--env-id mujococar --preset paper") and (args.reward_scale, args.episode_steps) == (1, None)
    car = cenra_sac.Args(env_id="mujococar", gamma=0.5)
    assert dataclasses.replace(car, action_repeat=4) == parse("--env-id mujococar --gamma 0.5 --action-repeat 4")
    assert dataclasses.replace(car, env_id="ml10-dense") == parse("--env-id ml10-dense --gamma 0.5")
    car.preset = "paper"
    car.resolve_defaults()
    assert car == parse("--env-id mujococar --gamma 0.5 --preset paper")
    with pytest.raises(Stop, match="--gamma should be less than or equal to 1, not 2"):
        cenra_sac.Args(gamma=2)


def test_what_wandb_agent_sends():
    args = parse("--layer_norm=False --cuda False --track=true --features TRUE --target_entropy=-1e-3 --q_lr=1e-05")
    assert (args.layer_norm, args.cuda, args.track, args.features) == (False, False, True, True)
    assert (args.target_entropy, args.q_lr) == (-0.001, 0.00001)
    assert parse("--target-entropy -1e-3").target_entropy == -0.001
    assert cli.parse(cenra_sac.Args, ["--tasks=['Push-v3', 'reach']"]).tasks == ["push", "reach"]


@dataclass
class Optimizer:
    rate: float = 0.1


@dataclass
class Mine(cenra_sac.Args):
    maybe: bool | None = None
    sizes: list[int] = field(default_factory=lambda: [1])
    mixed: tuple[int, str, float] = (1, "a", 0.5)
    note: str = None
    optimizer: Optimizer = field(default_factory=Optimizer)


def test_a_users_own_types():
    words = "--maybe False --sizes 3 4e2 --mixed 2 3 4 --env-id mujococar --optimizer.rate 2 --note none"
    args = cli.parse(Mine, words.split())
    assert (args.maybe, args.sizes, args.mixed, args.action_repeat) == (False, [3, 400], (2, "3", 4.0), 5)
    assert (args.optimizer, args.note) == (Optimizer(2), "none")
    assert [cli.parse(Mine, each).maybe for each in ([], ["--maybe"], ["--no-maybe"], ["--maybe=none"])] == [
        None,
        True,
        False,
        None,
    ]


@given(
    st.none() | st.booleans(), st.lists(st.integers(-9, 9)), st.text("a -=$'", min_size=1).map(str.strip).filter(bool)
)
def test_stored_flags_are_spelled_so_that_they_read_back(maybe, sizes, name):
    args = Mine(maybe=maybe, sizes=sizes, exp_name=name, note="x", optimizer=Optimizer(-3))
    words = cli.format_cli_args(to_json_values(get_flags(args)))
    assert cli.parse(Mine, words) == args


def test_the_paper_preset_is_standard_sac():
    parts = lambda args: (args.backup_entropy, args.huber_delta, args.actor_q_reduction)  # noqa: E731
    assert parts(parse("--preset paper")) == (True, None, "min") and parts(parse("")) == (False, 5, "mean")
    assert parts(parse("--preset paper --huber-delta 2")) == (True, 2, "min")


@pytest.mark.parametrize("calls_super", [False, True])
def test_a_users_post_init_sees_the_resolved_defaults(calls_super):
    @dataclass
    class Derived(cenra_sac.Args):
        horizon: int = field(init=False)

        def __post_init__(self):
            if calls_super:
                super().__post_init__()
            self.horizon = self.episode_steps // self.action_repeat

    assert cli.parse(Derived, ["--env-id", "mujococar"]).horizon == Derived(env_id="mujococar").horizon == 60


def test_ids_as_people_type_them():
    def clean(text):
        return cenra_dqn.Args(env_id=text).env_id

    assert clean(" cartpole, toys : threediscrete-v0,") == "CartPole-v1,toys:ThreeDiscrete-v0"
    assert clean("minigrid-empty-5x5-v0") == "minigrid:MiniGrid-Empty-5x5-v0"
    assert clean("Push-v3, cenra/reach-sparse-v0") == "push-sparse,reach-sparse"


REWARD_AGENT = {  # the lines of the paper's Table 5
    "reward_gamma": 0.99,
    "reward_batch_size": 256,
    "reward_actor_lr": 3e-4,
    "reward_lr": 1e-3,
    "reward_policy_frequency": 2,
    "reward_frequency": 1,  # its target moves with each update
    "reward_tau": 5e-3,
    "reward_learning_starts": 5_000,
}
DQN = {"knowledge_weight": 0.5, "gamma": 0.99, "buffer_size": 10**6, "batch_size": 128, "learning_starts": 10_000}
SAC = DQN | {"batch_size": 256, "policy_lr": 3e-4, "q_lr": 1e-3, "alpha_lr": 1e-4, "tau": 5e-3}
SAC |= {"policy_frequency": 2, "target_network_frequency": 1}
NOTHING_ELSE = {"num_envs": 1, "action_repeat": 1, "updates_per_step": 1, "episode_steps": None, "bfloat16": False}
NOTHING_ELSE |= {"novelty_coef": 0, "reward_scale": 1, "features": False, "goal_keys": False, "hindsight": False}
NOTHING_ELSE |= {"advice": False, "guide_weight": 0, "n_step": 1, "success_share": 0, "random_hold": 1}
NOTHING_ELSE |= {"layer_norm": False, "center_knowledge": False, "task_weights": "both", "reward_objective": "paper"}


@pytest.mark.parametrize("env_id", ["ml10-sparse", "ml50-dense", "mujococar", "toys:Goal-v0", "2dmaze", "3dpickup"])
def test_the_paper_preset_is_table_5_and_nothing_else(env_id):
    script, table = (cenra_dqn, DQN) if env_id[0].isdigit() else (cenra_sac, SAC)
    args, expected = parse(f"--env-id {env_id} --preset paper", script), REWARD_AGENT | table | NOTHING_ELSE
    assert {name: getattr(args, name) for name in expected} == expected


@each_script
def test_the_tables_name_real_flags_and_kinds(script):
    tables = [*script.Args.suites.values(), *script.Args.presets.values()]
    assert {name for table in tables for name in table} <= get_flags(script.Args()).keys()
    assert script.Args.suites.keys() <= {
        "outside",
        "goals",
        "far-goals",
        "grid-worlds",
        "discrete-states",
        *(kind for suite in SUITES.values() for kind in suite.kinds),
    }


def test_each_scripts_own_defaults_are_those_of_its_default_suite():
    assert not any(script.Args().origin.notes for script in SCRIPTS)


@each_script
def test_help_explains_the_flags_with_the_suites_defaults(script, capsys):
    with pytest.raises(SystemExit):
        parse("--env-id mujococar --preset paper --help", script)
    text = " ".join(capsys.readouterr().out.replace("│", "").split())
    assert "the policy agents' discount (default: 0.99)" in text and "--origin" not in text
    assert script.PolicyAgents.discrete or "evaluation excluded (default: 100000)" in text
