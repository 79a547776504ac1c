"""A run's task descriptions and their embeddings, which its folder keeps so that resuming needs no language model."""

import functools
import os
from collections.abc import Sequence
from contextlib import suppress

from cenra_envs import Stop
from cenra_envs.processes import call_in_child
from cenra_utils import files
from cenra_utils.run import Run, pictures

import torch
from torch import Tensor
lazy from matplotlib.figure import Figure


def embed(texts: list[str], model: str) -> list[list[float]]:
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise Stop(f"embedding the descriptions needs `pip install sentence-transformers` ({error})") from error
    load = functools.partial(SentenceTransformer, os.path.expanduser(model), device="cpu")
    with suppress(OSError, ValueError):  # the hub is asked only for a model that is not on this machine
        return load(local_files_only=True).encode(texts).tolist()
    try:
        print(f"Downloading the language model {model}", flush=True)
        return load().encode(texts).tolist()
    except (OSError, ValueError) as error:
        raise Stop(f"cannot load the language model {model!r}: {' '.join(str(error).split())}") from error


class Descriptions:
    """The texts are the given ones, or else the suite's. `embeddings` has a row for each task."""

    def __init__(self, run: Run, given: Sequence[str], model: str) -> None:
        self.tasks, self.path = run.suite.tasks, run.path / "embeddings.pt"
        texts = list(given) or [run.suite.descriptions.get(task, task) for task in self.tasks]
        if len(texts) != len(self.tasks) or not all(texts):
            raise Stop(f"--descriptions needs a text for each of {', '.join(self.tasks)}, not {texts}")
        if self.path.exists():
            self.content = files.read_tensors(self.path, "; delete it to embed the descriptions again")
        else:
            embeddings = torch.tensor(call_in_child(embed, texts, model))  # the model's memory goes with the child
            self.content = {"model": model, "tasks": self.tasks, "descriptions": texts, "embeddings": embeddings}
        self.embeddings: Tensor = self.content["embeddings"].clone()

    def save(self, adjacency: Tensor) -> None:
        """Writes embeddings.pt and adjacency.png. The run must hold the lock on its directory."""
        files.write_tensors(self.path, self.content | {"adjacency": adjacency})
        side = 4 + len(self.tasks) / 6
        figure = Figure(figsize=(side + 1, side), layout="constrained")
        axes = figure.subplots()
        figure.colorbar(axes.imshow(adjacency, vmin=0, vmax=1, cmap="Blues"), label="adjacency", shrink=0.7)
        axes.set_xticks(range(len(self.tasks)), self.tasks, rotation=90, parse_math=False)
        axes.set_yticks(range(len(self.tasks)), self.tasks, parse_math=False)
        pictures.save_figure(figure, self.path.with_name("adjacency.png"))
