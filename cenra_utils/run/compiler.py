"""Compiles a trace to native code with AOTInductor. `programs` runs this module in a subprocess."""

import operator
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cenra_envs.goals import goal_reward_operator
from cenra_utils.run import program_cache
from cenra_utils.run.tracing import Slot, Trace, find_leaves, map_leaves

import torch
from torch import Tensor, nn
lazy from torch._inductor import aoti_compile_and_package


def materialize_tensor(tensor: Tensor) -> Tensor:
    """Makes Inductor write `tensor` to memory, and not recompute it in each loop that reads it."""
    return tensor.as_strided(tensor.shape, tensor.stride())


def apply_adam(*tensors: list[Tensor], lr: Any, beta1: float, beta2: float, eps: float, **options: Any) -> None:
    """The fused kernel's arithmetic, in operations that Inductor can fuse with those around them."""
    if options["weight_decay"] or options["amsgrad"] or options["maximize"]:
        return torch._fused_adam_(*tensors, lr=lr, beta1=beta1, beta2=beta2, eps=eps, **options)  # type: ignore[call-overload]
    steps = torch.stack(tensors[5])
    step_sizes = materialize_tensor(lr / (1 - beta1**steps))
    corrections = materialize_tensor((1 - beta2**steps).rsqrt())
    for weight, gradient, mean, square, step_size, correction in zip(
        *tensors[:4], step_sizes, corrections, strict=True
    ):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        weight -= step_size * mean / (square.sqrt() * correction + eps)
    return None


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """With one row or column the product is a reduction, which fuses with the layer before it."""
    return (left[..., None] * right[:, None]).sum(2) if 1 in (*left.shape[1:], right.shape[2]) else left.bmm(right)


def add_product(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return beta * bias + alpha * multiply_matrices(left, right)


def differentiate_relu(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    """Without a boolean mask, which would be stored and read one element at a time."""
    return gradient * ((x - threshold) * 1e38).clamp(0, 1)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten._fused_adam_.default": apply_adam,
    "aten._fused_adam_.tensor_lr": apply_adam,
    "aten._foreach_add_.Scalar": lambda steps, one: [step.add_(one) for step in steps],
    "aten._foreach_lerp_.Scalar": lambda starts, ends, x: [a.lerp_(b, x) for a, b in zip(starts, ends, strict=True)],
    "aten.threshold_backward.default": differentiate_relu,
    "aten.bmm.default": multiply_matrices,
    "aten.baddbmm.default": add_product,
}


class TraceInterpreter(nn.Module):
    def __init__(self, trace: Trace, decompositions: dict[str, Callable[..., Any]]) -> None:
        super().__init__()
        self.get_trace = lambda: trace  # torch.export would traverse a plain attribute
        self.decompositions = decompositions

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        trace = self.get_trace()
        tensors = dict(zip(trace.inputs, inputs, strict=True))
        for name, slot_args, slot_kwargs, result_slots in trace.operations:
            args, kwargs = map_leaves(Slot, tensors.__getitem__, (slot_args, slot_kwargs))
            operation = self.decompositions.get(name) or operator.attrgetter(name)(torch.ops)
            tensors.update(zip(result_slots, find_leaves(Tensor, operation(*args, **kwargs)), strict=False))
        return [tensors[slot].clone() for slot in trace.outputs]


@torch.no_grad()
def compile_trace(trace: Trace, thread_count: int, package_path: Path) -> None:
    goal_reward_operator()
    inputs = tuple(torch.empty_strided(shape, stride, dtype=dtype) for dtype, shape, stride in trace.inputs.values())
    options = {
        "fallback_random": True,  # the random stream of an eager run
        "cpp.threads": thread_count,
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "realize_opcount_threshold": 8,  # or else a row's index is recomputed for each of its columns
        "realize_reads_threshold": 2,
    }
    program = torch.export.export(TraceInterpreter(trace, DECOMPOSITIONS), inputs)
    aoti_compile_and_package(program, package_path=str(package_path), inductor_configs=options)


def main() -> None:
    trace, thread_count, cache_path, package_path = pickle.load(sys.stdin.buffer)
    with program_cache.lock_entry(cache_path):
        if package := program_cache.read_entry(cache_path):  # another run has compiled it meanwhile
            package_path.write_bytes(package)
        else:
            compile_trace(trace, thread_count, package_path)
            program_cache.write_entry(cache_path, package_path.read_bytes())


if __name__ == "__main__":
    main()
