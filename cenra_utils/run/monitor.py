"""Checks that a call runs only shipped code and libraries, and notes the functions that it ran."""

import gc
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

from cenra_utils.run.manifest import is_shipped
from cenra_utils.run.tracing import NotReplayableError

from torch import Tensor

LIBRARY_PACKAGES = ("torch", "numpy", "gymnasium", "typing_extensions")
LIBRARY_MODULES = ("cenra_utils.run.graphs", "cenra_utils.run.tracing")
STDLIB_DIRECTORY = str(Path(traceback.__file__).parent)


class CalledFunction(NamedTuple):
    code: CodeType
    globals: dict[str, Any]
    is_shipped: bool  # otherwise it is a library's


def is_library(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a library's module, or of a named tuple's generated methods."""
    name = namespace.get("__name__", "")
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:  # which a user's file can shadow
        return (namespace.get("__file__") or STDLIB_DIRECTORY).startswith(STDLIB_DIRECTORY)
    return package in LIBRARY_PACKAGES or name in LIBRARY_MODULES or "_tuple_new" in namespace


class CallMonitor:
    """A profile function, which raises NotReplayableError before the first statement of any other function."""

    def __init__(self) -> None:
        self.functions: dict[tuple[int, int], CalledFunction] = {}
        self.error: NotReplayableError | None = None
        self.signal_handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.Signals}

    def is_incidental(self, frame: FrameType) -> bool:
        """Whether `frame` belongs to a signal handler or a lazy import, and so not to each call of the step."""
        for caller, _ in traceback.walk_stack(frame):
            if caller.f_code is CallMonitor.call.__code__:
                break
            if caller.f_code in self.signal_handlers or caller.f_code.co_filename.startswith("<frozen importlib"):
                return True
        return False

    def abort_call(self, reason: str) -> NoReturn:
        self.error = NotReplayableError(reason)
        raise self.error

    def check_frame(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call" and argument.__name__ in ("tolist", "numpy") and isinstance(argument.__self__, Tensor):
            self.abort_call(f"it reads a tensor with {argument.__name__}()")  # which dispatches no operation
        code = frame.f_code
        key = (id(code), id(frame.f_globals))
        if event != "call" or key in self.functions or self.is_incidental(frame):
            return
        is_library_code = is_library(frame.f_globals)
        if not is_library_code and not is_shipped(code):
            self.abort_call(f"{code.co_qualname} ({code.co_filename}:{code.co_firstlineno}) is edited or new code")
        self.functions[key] = CalledFunction(code, frame.f_globals, not is_library_code)

    def call(self, function: Callable[..., Any], args: tuple) -> Any:
        previous_profile = sys.getprofile()
        was_collecting = gc.isenabled()
        gc.disable()  # a collection runs the finalizers of unrelated objects
        sys.setprofile(self.check_frame)
        try:
            return function(*args)
        finally:
            sys.setprofile(previous_profile)
            if was_collecting:
                gc.enable()
            if self.error:  # also if a library has caught it
                raise self.error
