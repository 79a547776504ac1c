"""The hardware that a run has: its device, precision, cores and memory."""

import ctypes
import functools
import os
import platform
import resource
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cenra_utils.run.settings import Settings

import psutil
import torch

DRIVER = Path("/dev/nvidiactl")
CGROUPS, OUR_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if psutil.LINUX else psutil.cpu_count() or 1


def describe(device: torch.device) -> str:
    processor = f"{available_cores()} {platform.machine()} core{'s' * (available_cores() > 1)}"
    processor += f" ({torch.backends.cpu.get_cpu_capability()})"
    return f"{torch.cuda.get_device_name()} and {processor}" if device.type == "cuda" else processor


def first_line(error: object) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@functools.cache
def gpu_works() -> bool:
    """Whether there is a GPU on which this torch can compute. If there is one on which it cannot, a line says why."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                return bool((torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")).sum() == 8)
            reason = first_line(complaints[0].message) if complaints else None  # an old driver only warns
        except (RuntimeError, AssertionError) as error:  # such as: no kernel image is available
            reason = first_line(error)
    if not reason and DRIVER.exists() and not torch.version.cuda:
        reason = "it is a build for the CPU"
    if reason:
        print(f"torch {torch.__version__} cannot use the GPU ({reason}), so this runs on the CPU.", file=sys.stderr)
    return False


def device_of(args: Settings) -> torch.device:
    return torch.device("cuda" if args.cuda and gpu_works() else "cpu")


@contextmanager
def hide_gpu() -> Iterator[None]:
    """Makes `torch.cuda.is_available()` false, since optimizers and torch.export open a GPU if they see one."""
    # The driver reads CUDA_VISIBLE_DEVICES once, so it starts first: a later run of this process may want the GPU.
    # That creates no context. torch's NVML-based check then reads the variable in each call.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.is_available()
    overrides = {"CUDA_VISIBLE_DEVICES": "", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    previous = {name: os.environ[name] for name in overrides if name in os.environ}
    os.environ.update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            os.environ.pop(name, None)
        os.environ.update(previous)


def matmul_dtype(args: Settings) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively, unless the flags say no."""
    if device_of(args).type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native and args.bfloat16 else torch.float32


def keep_freed_memory() -> None:
    """glibc hands large tensors back to the kernel, and faulting them in again costs a third of a CPU update."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def cgroup_limits() -> Iterator[int]:
    """Those of this process's control group and of each above it, in either version's layout."""
    for line in OUR_CGROUPS.read_text().splitlines() if OUR_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for level in (Path(group), *Path(group).parents):
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int((CGROUPS / controllers / level.relative_to("/") / name).read_text())


def free_memory(device: torch.device) -> int:
    """The bytes that the machine, and the job's own limits, leave for new tensors."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0]
    used, address_space = psutil.Process().memory_info(), resource.getrlimit(resource.RLIMIT_AS)[0]
    room = [psutil.virtual_memory().available, *(limit - used.rss for limit in cgroup_limits())]
    return max(0, min(room + [address_space - used.vms] * (address_space != resource.RLIM_INFINITY)))
