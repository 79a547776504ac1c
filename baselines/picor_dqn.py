"""PiCor with discrete actions: DQN on one task at a time, then a correction that weighs all tasks.

After "PiCor" (Bai et al., AAAI 2023). This discrete form is our adaptation.
The backbone is dqn_backbone.py. docs/baselines.md says where this departs from the authors' code.
"""

import functools
from dataclasses import dataclass

from cenra_baselines import dqn_backbone, picor_sac
from cenra_baselines.dqn_backbone import Batch, Encoder, QNetworks, Transitions, soft_update
from cenra_baselines.picor_sac import MultiHead, PicorArgs, minimize_masked, prepend_codes
from cenra_envs import Suite
from cenra_utils.run import command, parse

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn


@dataclass
class Args(PicorArgs, dqn_backbone.Args):
    temperature: PositiveFloat = 0.1
    """the correction's policy is the softmax of the Q-values divided by this"""


class CodedMultiHead(MultiHead):
    """Reads the batches of all tasks in their order, or that of the one task whose code is `current_code`."""

    def __init__(self, tasks: int, inputs: int, outputs: int, args: Args) -> None:
        super().__init__(tasks, inputs, outputs, args)
        self.current_code = nn.Buffer(torch.zeros(1, tasks), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(prepend_codes(x, None if len(x) == self.tasks else self.current_code))


class PolicyAgents(dqn_backbone.PolicyAgents):
    """Policy optimization: the tasks update the shared network in turn."""

    def build_networks(self, tasks: int, feature_shape: tuple[int, ...], actions: int) -> QNetworks:
        encoder = Encoder(1, feature_shape, self.args, self.args.widening)
        return QNetworks(encoder, CodedMultiHead(tasks, encoder.size, actions, self.args))

    def update_task(self, task: Tensor, batch: Transitions, update_targets: bool) -> dict[str, Tensor]:
        """Updates on the batch of one task, [1, batch]."""
        code = torch.eye(self.actors.net.tasks, device=task.device)[task]
        for network in (self.actors, self.targets):
            network.net.current_code.copy_(code)
        loss, _ = self.loss(batch)
        minimize_masked(loss.sum(), self.optimizer, self.actors.net.get_head_masks(code))
        if update_targets:
            soft_update(self.targets, self.actors, self.args.tau)
        return {"losses/td_loss": loss.detach().mean()}

    def compute_log_density(self, batch: Batch) -> Tensor:
        log_probabilities = (self.actors.get_values(batch.obs) / self.args.temperature).log_softmax(-1)
        return log_probabilities.gather(2, batch.action[..., None])[..., 0]

    def get_correction_weights(self) -> float:
        """DQN has no temperatures by which to weigh the tasks."""
        return 1 / self.actors.net.tasks


class Correction(picor_sac.Correction):
    def __init__(self, suite: Suite, args: Args, agents: PolicyAgents, replay: dqn_backbone.ReplayBuffer) -> None:
        super().__init__(suite, args, agents, replay)
        self.learning_rate = nn.Buffer(torch.tensor(args.correction_lr), persistent=False)

    def build_value_network(self, suite: Suite) -> tuple[nn.Module, float]:
        encoder = Encoder(1, suite.feature_shape, self.args, self.args.widening)
        head = CodedMultiHead(len(suite.tasks), encoder.size, 1, self.args)
        return nn.Sequential(encoder, head), self.args.learning_rate

    def update_schedules(self, agents: PolicyAgents) -> None:
        """The learning rate decays with DQN's, which late in a run could not undo a larger correction."""
        self.learning_rate.copy_(agents.learning_rate * (self.args.correction_lr / self.args.learning_rate))
        self.actor_optimizer.param_groups[0]["lr"] = self.learning_rate


train = functools.partial(
    picor_sac.train, backbone=dqn_backbone, agents_class=PolicyAgents, correction_class=Correction
)


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
