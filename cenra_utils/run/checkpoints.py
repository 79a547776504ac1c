"""The learner's whole state: its modules, the optimizers that they hold as attributes, and torch's random streams."""

import copy
from typing import Any

from cenra_envs import Stop

import torch
from torch import nn


class Learner:
    def __init__(self, parts: dict[str, nn.Module], device: torch.device) -> None:
        self.modules, self.on_gpu = nn.ModuleDict(parts).to(device), device.type == "cuda"
        self.optimizers = {
            f"{path}.{name}": optimizer
            for path, module in self.modules.named_modules()
            for name, optimizer in vars(module).items()
            if isinstance(optimizer, torch.optim.Optimizer)
        }
        self.allow_capture()

    def allow_capture(self) -> None:
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                group["capturable"] = self.on_gpu

    def trained_parameters(self) -> int:
        """Those that have had a step. Target networks do not count, and nor does a frozen part."""
        return sum(
            each.numel() for each in {each for optimizer in self.optimizers.values() for each in optimizer.state}
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "modules": self.modules.state_dict(),
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state() if self.on_gpu else None,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Copies what it keeps, because `saved` is mapped from a file that the next checkpoint replaces."""
        initial = self.modules.state_dict() if saved.get("is_partial") else {}
        dropped = {*saved.get("optional_parts", ())} - {*self.modules}
        state = {name: value for name, value in saved["modules"].items() if name.partition(".")[0] not in dropped}
        try:
            self.modules.load_state_dict(initial | state)
        except RuntimeError as error:
            raise Stop(f"the checkpoint does not fit this script: {error}") from error
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(copy.deepcopy(saved["optimizers"][name]))
        self.allow_capture()  # the run may have moved to another device
        torch.set_rng_state(saved["rng"].clone())
        if self.on_gpu and saved["cuda_rng"] is not None:
            torch.cuda.set_rng_state(saved["cuda_rng"].clone())
