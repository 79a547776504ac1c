"""One run: its flags, directory, checkpoints, logs, scores and device."""

from cenra_utils.cli import command, parse
from cenra_utils.run import memory
from cenra_utils.run.device import matmul_dtype
from cenra_utils.run.graphs import compiled_on_gpu
from cenra_utils.run.run import Run
from cenra_utils.run.settings import Settings, get_choice
from cenra_utils.run.storage import Storage

__all__ = ["Run", "Settings", "Storage", "command", "compiled_on_gpu", "get_choice", "matmul_dtype", "memory", "parse"]
