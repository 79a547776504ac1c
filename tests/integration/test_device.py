"""Starting on whatever hardware there is. What stands in for a GPU here is said in each test."""

import os
import warnings
from pathlib import Path

import cenra_sac
from cenra_envs import Stop
from cenra_utils import files
from cenra_utils.run import Run, device

import psutil
import pytest
import torch
from helpers import make_args, train


def old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old\nmore", stacklevel=1)
    return False


@pytest.mark.parametrize(("available", "words"), [(old_driver, "driver on your system is too old"), (lambda: True, "")])
@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU that torch calls available must fail to compute")
def test_a_gpu_that_cannot_be_used_is_named_and_the_run_goes_on(available, words, monkeypatch, capsys):
    monkeypatch.setattr(device, "gpu_works", device.functools.cache(device.gpu_works.__wrapped__))
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: os.environ.get("CUDA_VISIBLE_DEVICES") != "" and available()
    )
    train(cenra_sac, cuda=True)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "GPU" in line]
    assert words in line and line.endswith("so this runs on the CPU.")


@pytest.mark.parametrize(
    ("native", "asked", "used"), [(1, True, "bfloat16"), (0, True, "float32"), (1, False, "float32")]
)
def test_a_run_records_the_precision_that_it_used(native, asked, used, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    config = files.read_json(train(cenra_sac, bfloat16=asked) / "config.json")
    assert config["hardware"].endswith(f" (AVX2), in {used}")


@pytest.mark.parametrize("visible_devices", [None, "3"])
def test_cpu_run_hides_the_gpu_and_restores_the_environment(visible_devices, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    with Run(make_args(cenra_sac, cuda=False), discrete=False):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible_devices


def test_float32_products_keep_their_precision_in_a_run():
    left, right = torch.randn(2, 4, 256, 256)
    precision = torch.backends.mkldnn.matmul.fp32_precision
    with Run(make_args(cenra_sac), discrete=False):
        assert torch.backends.mkldnn.matmul.fp32_precision == precision
        assert (left.bmm(right) - left.double().bmm(right.double())).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_buffers_beyond_the_jobs_cgroup_are_refused(line, file, monkeypatch):
    Path("groups", file).parent.mkdir(parents=True)
    Path("groups", file).write_text(str(psutil.Process().memory_info().rss + 10**8))
    Path("groups/memory.max").write_text("max\n")
    Path("ours").write_text(f"1:cpu:/\n{line}\n")
    monkeypatch.setattr(device, "CGROUPS", Path("groups"))
    monkeypatch.setattr(device, "OUR_CGROUPS", Path("ours"))
    with pytest.raises(Stop, match=r"need 1\.6 GB but 0\.[01] GB is free"):
        train(cenra_sac, buffer_size=10**7, total_timesteps=10**7)
