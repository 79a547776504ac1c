"""CenRA with DQN policy agents and the reward agent of the authors' released code (cenra_released_sac.py).

The rest is cenra_dqn.py, and `--preset paper` gives the authors' settings.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import cenra_dqn
from cenra_baselines import cenra_released_sac
from cenra_utils.run import command, parse


@dataclass
class Args(cenra_released_sac.ReleasedArgs, cenra_dqn.Args):
    presets: ClassVar[dict[str, dict[str, Any]]] = cenra_released_sac.get_presets(cenra_dqn.Args)


class ReleasedRewardAgent(cenra_released_sac.ReleasedRewardAgent):
    network_class = cenra_dqn.RewardNetwork


cenra_dqn.REWARD_AGENTS["released"] = ReleasedRewardAgent
train = cenra_dqn.train


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
