"""Records a function's tensor operations, backward passes and optimizers included, without their side effects."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # the import that torch's docs give for this class

DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotReplayableError(Exception):
    """Replaying a step might not give its eager result. The message completes "<step> runs eagerly, because"."""


class Slot(int):
    """A tensor's index in a trace."""

    def __repr__(self) -> str:
        return f"t{int(self)}"


class Trace(NamedTuple):
    """Plain data, from which a program is compiled."""

    inputs: dict[Slot, tuple]  # each one's dtype, shape and strides
    operations: list[tuple[str, tuple, dict[str, Any], list[Slot]]]  # name, args, kwargs and results
    outputs: list[Slot]


def map_leaves(leaf_type: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each `leaf_type` in nested lists, dictionaries and tuples, named or not."""
    if isinstance(value, dict):
        return {key: map_leaves(leaf_type, function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))([map_leaves(leaf_type, function, item) for item in value])
    return function(value) if isinstance(value, leaf_type) else value


def find_leaves(leaf_type: type, value: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaf_type, leaves.append, value)
    return leaves


def get_layout(tensor: Tensor) -> tuple:
    return tensor.dtype, tuple(tensor.shape), tensor.stride()


def get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_traceable(operation: Any, args: tuple) -> bool:
    if operation is torch.ops.aten.index.Tensor:
        return all(index.dtype != torch.bool for index in find_leaves(Tensor, args[1]))
    is_python_data = operation is torch.ops.aten.lift_fresh.default
    has_undeclared_write = "batch_norm" in operation.name()
    return not (is_python_data or has_undeclared_write or DATA_DEPENDENT_TAGS.intersection(operation.tags))


class Tracer(TorchDispatchMode):
    """Records each operation in `trace`, and skips those that write to a tensor or call back into Python."""

    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace({}, [], [])
        self.tensors: list[Tensor] = []  # by slot; kept alive, so that no address is reused
        self.slots: dict[tuple, Slot] = {}
        self.written_addresses: set[int] = set()

    def add_slot(self, tensor: Tensor) -> Slot:
        slot = Slot(len(self.tensors))
        self.slots[tensor.data_ptr(), get_layout(tensor)] = slot
        self.tensors.append(tensor)
        return slot

    def add_input(self, tensor: Tensor) -> Slot:
        if has_hooks(tensor):
            raise NotReplayableError("one of its tensors has a hook")
        slot = self.add_slot(tensor)
        self.trace.inputs[slot] = get_layout(tensor)
        return slot

    def get_slot(self, tensor: Tensor) -> Slot:
        """A tensor that no operation has produced becomes an input."""
        slot = self.slots.get((tensor.data_ptr(), get_layout(tensor)))
        return self.add_input(tensor) if slot is None else slot

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = operation._schema
        if operation.namespace == "profiler":
            return operation(*args, **kwargs)
        if not is_traceable(operation, args):
            raise NotReplayableError(f"it uses {operation}, which cannot be traced")
        slot_args, slot_kwargs = map_leaves(Tensor, self.get_slot, (args, kwargs))
        if operation.namespace != "aten":  # a goal environment's compute_reward
            result = operation(*map_leaves(Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
            result = torch.zeros_like(result, device=args[0].device)
        elif schema.is_mutable and torch.Tag.inplace_view not in operation.tags:
            values = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
            targets = [values[argument.name] for argument in schema.arguments if argument.is_write]
            self.written_addresses.update(map(get_storage_address, find_leaves(Tensor, targets)))
            result = targets[0] if schema.returns else None
        else:
            result = operation(*args, **kwargs)
        result_slots = [self.add_slot(tensor) for tensor in find_leaves(Tensor, result)]
        self.trace.operations.append((str(operation), slot_args, slot_kwargs, result_slots))
        return result
