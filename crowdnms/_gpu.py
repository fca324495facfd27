"""Whether Triton can serve a call, and what happens if it cannot."""

import functools
import importlib
import re
import warnings
from typing import Any

import torch

from ._inputs import Columns
from ._options import Rule

_OLDEST_TRITON = (3, 5)
_OLDEST_CARD = (7, 0)  # Triton supports sm_80 and later. Those before it get a try
_uncompilable: set[tuple[Any, ...]] = set()  # forms of call; each try would take seconds


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("crowdnms.kernels.launch")


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """What keeps Triton from running on this device."""
    try:
        import triton

        if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) < _OLDEST_TRITON:
            return f"Triton {triton.__version__} is older than {'.'.join(map(str, _OLDEST_TRITON))}"
        _kernels()
        from crowdnms.kernels.probe import do_nothing
    except Exception as error:  # a stray folder of its name, or a frozen app with no source files
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "Triton is not installed"
        return f"Triton or its kernels cannot be imported ({_summary(error)})"
    if device.type != "cuda":
        return None
    card = torch.cuda.get_device_capability(device)
    if not torch.version.hip and card < _OLDEST_CARD:
        return "{} is sm_{}{}, and Triton supports sm_80 and later".format(device, *card)
    try:
        with torch.cuda.device(device):
            do_nothing[(1,)]()
    except Exception as error:  # no C compiler, no Python headers, a card that it does not know
        if "out of memory" in str(error):  # that passes, and so must not be remembered
            raise
        return f"Triton cannot run an empty kernel here ({_summary(error)})"
    return None


@functools.cache
def _warn_once(cause: str) -> None:
    message = (
        f"{cause}, so crowdnms copies GPU tensors to the CPU and back. The results are the same."
    )
    warnings.warn(message, stacklevel=2)


def has_kernels(boxes: torch.Tensor, backend: str | None) -> bool:
    """Whether this call may use Triton. It raises if the call must, and cannot."""
    if backend != "triton" and (backend is not None or not boxes.is_cuda):
        return False
    if cause := obstacle(boxes.device):
        if backend == "triton":
            raise ImportError(f"backend='triton' is not available: {cause}")
        _warn_once(cause)
        return False
    if not boxes.is_cuda and not _kernels().INTERPRETED:
        raise ValueError(f"backend='triton' needs a GPU, but boxes is on {boxes.device}")
    return True


def _form(name: str, columns: Columns, rule: Rule) -> tuple[Any, ...]:
    dtypes = [None if column is None else column.dtype for column in columns]
    return name, columns.boxes.device, rule.kind, *dtypes


def launch(name: str, backend: str | None, columns: Columns, rule: Rule, *more: Any) -> Any:
    """The result of a function of `kernels.launch`, or None if the host must take the call: to word
    the error for a bad value, or because a kernel does not compile."""
    if _uncompilable and backend is None and _form(name, columns, rule) in _uncompilable:
        return None
    kernels, card = _kernels(), columns.boxes.get_device()
    try:
        if card < 0 or card == torch.cuda.current_device():
            return getattr(kernels, name)(columns, rule, *more)
        with torch.cuda.device(card):  # Triton launches on the current device
            return getattr(kernels, name)(columns, rule, *more)
    except kernels.CompileError as error:
        if backend == "triton":
            raise
        _uncompilable.add(_form(name, columns, rule))
        _warn_once(str(error))
        return None
