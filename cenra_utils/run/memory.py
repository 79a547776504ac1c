"""Early refusal of what cannot fit in memory. Each estimate is a lower bound, so no run that fits is refused."""

import re
from collections.abc import Iterable

from cenra_envs import Stop
from cenra_utils.run.device import device_of, first_line, free_memory
from cenra_utils.run.settings import Settings

import torch

FLOAT_BYTES = 4
ACTIVATION_BYTES = 12  # of one hidden unit: two layers in bfloat16, around their activation and in the backward pass
ALLOCATION_ERROR = re.compile(r"can't allocate memory|not enough memory|Storage size calculation overflowed")


def require_memory(needed: float, device: torch.device, subject: str, flags: str) -> None:
    free = free_memory(device)
    if needed > free:
        raise Stop(f"{subject} need {needed / 1e9:.1f} GB but {free / 1e9:.1f} GB is free; lower {flags}")


def check_layer(weight_count: int, flag: str) -> None:
    """Before a layer is built. Training needs its gradient and Adam's two moments too."""
    require_memory(4 * weight_count * FLOAT_BYTES, torch.device("cpu"), "the networks", flag)


def check_batch(row_count: int, width: int, args: Settings, flag: str) -> None:
    """For a batch that passes through hidden layers of `width` units."""
    require_memory(row_count * width * ACTIVATION_BYTES, device_of(args), "the batches", flag)


def check_optimizers(optimizers: Iterable[torch.optim.Optimizer], device: torch.device) -> None:
    """Once the networks are built, for their gradients and Adam's moments."""
    parameters = {x for optimizer in optimizers for group in optimizer.param_groups for x in group["params"]}
    require_memory(3 * sum(x.nbytes for x in parameters), device, "the networks' optimizers", "their width")


def explain_allocation_error(error: BaseException | None) -> None:
    """For what the estimates miss."""
    if isinstance(error, torch.OutOfMemoryError) or (
        type(error) is RuntimeError and ALLOCATION_ERROR.search(str(error))
    ):
        raise Stop(f"out of memory; make the networks or the batches smaller ({first_line(error)[:200]})") from error
