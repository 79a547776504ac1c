"""Memory for a script's buffers: refused at once if it cannot fit, and saved only as far as it is filled."""

from collections.abc import Sequence
from typing import Any

from cenra_utils.run.memory import require_memory

import torch
from torch import Tensor, nn


class Storage(nn.Module):
    """`columns[i]` has room for `capacity` tensors like `examples[i]`. The script counts its writes in `written`."""

    written: Tensor

    def __init__(self, examples: Sequence[Tensor], capacity: int, device: torch.device) -> None:
        super().__init__()
        needed = capacity * sum(example.nbytes for example in examples)
        require_memory(needed, device, "the buffers", "--buffer-size")
        self.columns = [torch.empty(capacity, *like.shape, dtype=like.dtype, device=device) for like in examples]
        self.register_buffer("written", torch.zeros((), dtype=torch.int64, device=device))

    def get_extra_state(self) -> Any:
        # Through NumPy, because torch.save would write all the memory behind a slice.
        return [torch.from_numpy(column[: int(self.written)].cpu().numpy()) for column in self.columns]

    def set_extra_state(self, state: Any) -> None:
        for column, saved in zip(self.columns, state, strict=True):
            column[: len(saved)] = saved
