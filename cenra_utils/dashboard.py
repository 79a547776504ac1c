"""Creates a wandb workspace in which the seeds of each experiment are averaged in one chart."""

from collections.abc import Sequence
from dataclasses import dataclass

from cenra_envs import Stop
from cenra_utils.cli import command, parse

import wandb
import wandb_workspaces.reports.v2 as wr
import wandb_workspaces.workspaces as ws

# Each section's panels: a metric's name, or a prefix under which every task has a line.
SECTIONS = {
    "Scores": ["eval/success", "eval/episodic_return", "eval/success/", "eval/return/"],
    "Training episodes": ["charts/success", "charts/episodic_return", "charts/episodic_length", "success/", "return/"],
    "Reward agent": ["knowledge/mean", "knowledge/std", "similarity_weight/", "performance_weight/", "task_weight/"],
    "Losses": ["losses/qf_loss", "losses/actor_loss", "losses/alpha", "losses/td_loss", "losses/reward_critic_loss"],
    "Speed": ["charts/SPS"],
}


@dataclass
class Dashboard:
    wandb_project_name: str = "cenra"
    """the project to which --track logs"""
    wandb_entity: str | None = None
    """the wandb team or user; if None, your default"""


def chart(metric: str) -> wr.LinePlot:
    prefix = metric.endswith("/")
    return wr.LinePlot(
        title=metric.rstrip("/"),
        x="global_step",
        y=[] if prefix else [metric],
        metric_regex=f"^{metric}" if prefix else None,
        groupby_aggfunc="mean",
        groupby_rangefunc="stderr",
    )


def workspace(entity: str, project: str) -> ws.Workspace:
    sections = [ws.Section(name, [*map(chart, metrics)], is_open=True) for name, metrics in SECTIONS.items()]
    final = [wr.BarPlot(title=name, metrics=[name]) for name in ("eval/success", "eval/episodic_return")]
    media = [wr.MediaBrowser(media_keys=[key]) for key in ("media/videos", "media/arrows")]
    return ws.Workspace(
        entity=entity,
        project=project,
        name="CenRA",
        sections=[*sections, ws.Section("Final policy", [*final, *media], is_open=True)],
        settings=ws.WorkspaceSettings(x_axis="global_step"),
        runset_settings=ws.RunsetSettings(groupby=[ws.Metric("Group")]),
    )


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(Dashboard, argv)
    try:
        entity = args.wandb_entity or wandb.Api().default_entity or ""
        print(workspace(entity, args.wandb_project_name).save().url)
    except wandb.Error as error:
        raise Stop(f"wandb: {error} (this needs `wandb login`, and a project that --track has logged to)") from error


run = command(main)

if __name__ == "__main__":
    run()
