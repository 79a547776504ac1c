"""A verified dry run of a step: its trace, and the conditions under which replaying that gives the eager result."""

from collections.abc import Callable, Iterable
from typing import Any

from cenra_utils.run.guards import Guard
from cenra_utils.run.monitor import CallMonitor
from cenra_utils.run.tracing import (
    NotReplayableError,
    Slot,
    Tracer,
    find_leaves,
    get_storage_address,
    has_hooks,
    map_leaves,
)

import torch
from torch import Tensor


def get_torch_settings(device: torch.device) -> tuple:
    return (
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_autocast_enabled(device.type),
        torch.get_default_dtype(),
    )


def describe_tensor(tensor: Tensor) -> tuple:
    """All that a recording assumes of a tensor, whose elements may change."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.requires_grad, has_hooks(tensor)


def describe_arguments(args: tuple) -> tuple:
    return map_leaves(Tensor, lambda tensor: (tensor.dtype, tensor.shape, tensor.requires_grad), args)


class Recording:
    """Calls `function` once, changing no tensor, `.grad` or random stream. Raises NotReplayableError.

    The trace's inputs are the tensors in `args` and then `state`: parameters, buffers and the optimizers' moments.
    Its outputs are the returned tensors and then the new gradients.
    """

    def __init__(
        self, function: Callable[..., Any], args: tuple, parameters: Iterable[Tensor], device: torch.device
    ) -> None:
        if torch.is_autocast_enabled(device.type):
            raise NotReplayableError("autocast is enabled")
        self.function = function
        self.device = device
        self.conditions = self.get_conditions(args)
        args = map_leaves(Tensor, lambda x: x.to(device, memory_format=torch.contiguous_format, copy=True), args)
        tracer = Tracer()
        arguments = find_leaves(Tensor, args)
        for argument in arguments:
            tracer.add_input(argument)

        monitor = CallMonitor()
        old_gradients = {parameter: parameter.grad for parameter in parameters}
        try:
            with (
                torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
                torch.autograd.set_multithreading_enabled(False),  # the monitor sees only this thread
                tracer,
            ):
                outputs = monitor.call(function, args)
            gradients = {key: key.grad for key, gradient in old_gradients.items() if key.grad is not gradient}
        finally:
            for parameter, gradient in old_gradients.items():
                parameter.grad = gradient

        self.gradient_parameters = list(gradients)
        self.result_slots = map_leaves(Tensor, tracer.get_slot, (outputs, list(gradients.values())))
        self.trace = tracer.trace
        self.trace.outputs.extend(find_leaves(Slot, self.result_slots))
        self.state = {slot: tracer.tensors[slot] for slot in list(self.trace.inputs)[len(arguments) :]}
        self.state_description = self.describe_state()
        self.called_functions = list(monitor.functions.values())
        self.guard = Guard(function, self.called_functions)
        self.check_tensors(tracer, arguments, find_leaves(Tensor, outputs), find_leaves(Tensor, old_gradients))

    def check_tensors(
        self, tracer: Tracer, arguments: list[Tensor], outputs: list[Tensor], old_gradients: list[Tensor]
    ) -> None:
        state_addresses = [get_storage_address(tensor) for tensor in self.state.values() if tensor.numel()]
        new_addresses = {get_storage_address(tensor) for tensor in tracer.tensors if tensor.numel()}
        new_addresses -= set(state_addresses)
        if any(tensor.requires_grad for tensor in (*arguments, *outputs)):
            raise NotReplayableError("an argument or a result requires a gradient")
        if any(get_storage_address(tensor) in tracer.written_addresses for tensor in arguments):
            raise NotReplayableError("it writes to an argument")
        if any(state_addresses.count(address) > 1 for address in tracer.written_addresses):
            raise NotReplayableError("it writes to a tensor of which it also uses another view")
        if any(get_storage_address(tensor) in state_addresses for tensor in old_gradients):
            raise NotReplayableError("it reads the gradients of an earlier call")
        if any(get_storage_address(tensor) in new_addresses for tensor in self.guard.tensors):
            raise NotReplayableError("it keeps a new tensor in Python state")
        if any(tensor.device.type != self.device.type for tensor in self.guard.tensors):
            raise NotReplayableError(f"it uses a tensor that is not on {self.device}")

    def get_conditions(self, args: tuple) -> tuple:
        return describe_arguments(args), get_torch_settings(self.device)

    def describe_state(self) -> list[tuple]:
        return [describe_tensor(tensor) for tensor in self.state.values()]

    def check_conditions(self, args: tuple) -> None:
        if self.get_conditions(args) != self.conditions:
            raise NotReplayableError("its arguments' shapes or dtypes, or torch's settings, have changed")
        if self.describe_state() != self.state_description:
            raise NotReplayableError("the memory, requires_grad or hooks of one of its tensors have changed")

    def verify_trace(self, args: tuple, parameters: Iterable[Tensor]) -> None:
        """Traces again, requires the same operations on the same tensors, and renews the guard."""
        guard = Guard(self.function, self.called_functions)
        # Before tracing, because an optimizer whose state was cleared would initialize it from the dry run.
        if any(id(tensor) not in guard.visited for tensor in self.guard.tensors):
            raise NotReplayableError("one of its tensors was replaced")
        new = Recording(self.function, args, parameters, self.device)
        if not guard.is_unchanged() or repr((new.trace, new.result_slots)) != repr((self.trace, self.result_slots)):
            raise NotReplayableError("a Python value that it reads has changed")
        if new.state_description != self.state_description:
            raise NotReplayableError("one of its tensors was replaced")
        self.called_functions = new.called_functions
        self.guard = new.guard

    def unpack_results(self, tensors: list[Tensor]) -> Any:
        """From the trace's output tensors, sets each `.grad` and returns what the function returns."""
        tensors_by_slot = dict(zip(self.trace.outputs, tensors, strict=True)) | self.state
        outputs, gradients = map_leaves(Slot, tensors_by_slot.__getitem__, self.result_slots)
        for parameter, gradient in zip(self.gradient_parameters, gradients, strict=True):
            parameter.grad = gradient
        return outputs
