"""What a run writes and prints of itself: metrics.jsonl, the progress bar and the final table."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from cenra_utils import files

from tqdm import tqdm


def whole_lines(text: bytes) -> bytes:
    """Without a last line that a crash or a full disk cut short."""
    return text[: text.rfind(b"\n") + 1]


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in whole_lines((folder / "metrics.jsonl").read_bytes()).splitlines() if line]


class Log:
    """metrics.jsonl and the progress bar. `size` is the file's length at the checkpoint that the run goes on from."""

    def __init__(self, folder: Path, size: int, step: int, total: int) -> None:
        self.path = folder / "metrics.jsonl"
        with files.writing(self.path):
            self.file = self.path.open("ab", buffering=0)
            self.size = self.file.truncate(len(whole_lines(self.path.read_bytes()[:size])))
        layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} steps per task{postfix}, {remaining} left"
        pause = 0.2 if sys.stderr.isatty() else 30  # seconds; a job's log file needs few lines
        step, self.total = min(step, total), total
        self.bar = tqdm(initial=step, total=total, unit_scale=True, bar_format=layout, mininterval=pause, miniters=1)

    def write(self, metrics: dict[str, Any]) -> None:
        line = json.dumps(metrics).encode() + b"\n"
        with files.writing(self.path):
            while line:  # a disk that fills up takes part of a line, and refuses only the next write
                written = self.file.write(line)
                self.size, line = self.size + written, line[written:]
        names = {"charts/success": "success", "charts/episodic_return": "return"}
        score = [f"{word} {metrics[name]:.2f}" for name, word in names.items() if name in metrics][:1]
        self.bar.set_postfix_str(", ".join([*score, f"{metrics['charts/SPS']:,.0f} steps/s"]), refresh=False)

    def advance(self, step: int) -> None:
        self.bar.update(min(step, self.total) - self.bar.n)

    def sync(self) -> int:
        """Puts the file on disk, and returns its length."""
        with files.writing(self.path):
            os.fsync(self.file.fileno())
        return self.size

    def close(self) -> None:
        self.bar.close()
        self.file.close()


def print_scores(result: dict[str, Any]) -> None:
    rows = [*result["tasks"].items(), ("mean", {"return": result["mean_return"], "success": result["mean_success"]})]
    width, flagged = max(len(name) for name, _ in rows), result["mean_success"] is not None
    print(f"{'task':<{width}}  {'return':>9}" + "  success" * flagged)
    for name, score in rows:
        success = "" if score["success"] is None else f"  {score['success']:7.2f}"
        print(f"{name:<{width}}  {score['return']:9.3f}{success}")


def print_result(result: dict[str, Any], folder: Path) -> None:
    print_scores(result)
    for name, value in result["findings"].items():
        print(f"{name.replace('_', ' ')}: {value:.3f}")
    print(f"{result['steps_per_task']:,} steps per task in {result['wall_seconds']:.0f} s. Saved in {folder}")
