"""TensorBoard, and Weights & Biases, which is used only with --track and can never stop a run that has begun."""

import importlib.util
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cenra_envs import Stop
from cenra_utils.run.directory import RunDirectory
from cenra_utils.run.settings import Settings

lazy import wandb
lazy from torch.utils.tensorboard import SummaryWriter


class Tracker:
    def __init__(self, args: Settings, directory: RunDirectory, start_step: int) -> None:
        self.run: Any = None
        self.writer: Any = None
        if args.tensorboard:
            if not importlib.util.find_spec("tensorboard"):
                raise Stop('--tensorboard needs that package: pip install -e ".[tensorboard]"')
            self.writer = SummaryWriter(directory.path, purge_step=start_step + 1)  # hides what followed the checkpoint
        if not args.track:
            return
        try:
            self.run = wandb.init(
                project=args.wandb_project_name,
                entity=args.wandb_entity,
                id=directory.config["id"],
                resume="allow",
                name=directory.path.name,
                group=f"{args.env_id[:60]}__{args.exp_name[:50]}__{directory.experiment}",
                dir=directory.path,
                config=directory.config["flags"],
                allow_val_change=True,
                reinit="create_new" if wandb.run else "default",  # a run that the caller has open stays theirs
                settings=wandb.Settings(console="off"),
            )
        except wandb.Error as error:
            raise Stop(f"--track: {error} (run `wandb login`, or set WANDB_MODE=offline)") from error
        self.run.define_metric("*", step_metric="global_step")

    def attempt(self, call: Callable[[], Any]) -> None:
        if self.run is not None:
            try:
                call()
            except Exception as error:
                self.run = None
                print(f"\nwandb failed ({error!r}). The run goes on, and logs to metrics.jsonl alone.", file=sys.stderr)

    def log(self, metrics: dict[str, Any]) -> None:
        """A line of metrics.jsonl."""
        for name, value in metrics.items() if self.writer else ():
            if isinstance(value, int | float) and name != "global_step":
                self.writer.add_scalar(name, value, metrics["global_step"])

        def call() -> None:
            line: Any = {name: math.nan if value is None else value for name, value in metrics.items()}
            for name in (name for name, value in line.items() if isinstance(value, dict)):
                line[name] = wandb.Histogram(np_histogram=(line[name]["counts"], line[name]["edges"]))
            self.run.log(line)

        self.attempt(call)

    def log_media(self, step: int, pictures: list[Path], videos: list[Path]) -> None:
        def call() -> None:
            media: dict[str, Any] = {f"media/{path.stem}": wandb.Image(str(path)) for path in pictures}
            if videos:
                media["media/videos"] = [wandb.Video(str(path), caption=path.stem, format="mp4") for path in videos]
            self.run.log({"global_step": step} | media)

        self.attempt(call)

    def close(self, failed: bool) -> None:
        if self.writer:
            self.writer.close()
        self.attempt(lambda: self.run.finish(exit_code=int(failed)))
