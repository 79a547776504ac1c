import gc
import os
import signal
from pathlib import Path
from string import ascii_letters

from cenra_utils.run import descriptions, exports, pictures

import pytest
import torch
from hypothesis import settings

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
signal.signal(signal.SIGINT, signal.default_int_handler)  # after `&` or nohup, the scripts would inherit ignoring these
signal.signal(signal.SIGHUP, signal.SIG_DFL)
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # torch's objects are so many that Python's default spends a tenth of the time on them


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _subprocesses_start_quickly(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("startup")))


@pytest.fixture(autouse=True)
def _no_exports_or_curves(request, monkeypatch):
    """They take longer than a small run, so in this process only the tests marked `whole` make them."""
    if not request.node.get_closest_marker("whole"):
        monkeypatch.setattr(exports.Exported, "write", lambda *_, **__: None)
        monkeypatch.setattr(pictures, "draw_curves", lambda *_: None)


@pytest.fixture(autouse=True)
def letter_counts_for_a_language_model(monkeypatch):
    """The real model takes seconds to load, so only the tests of it do."""
    monkeypatch.setattr(
        descriptions, "embed", lambda texts, _: [[float(x.count(c)) for c in ascii_letters] for x in texts]
    )
