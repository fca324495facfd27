"""Sends a call to the backend for its arrays. Every line here is paid for by every call."""

from typing import Any, NamedTuple

from numpy import ndarray

from . import _host
from ._arrays import Array, is_tensor
from ._core import suppress
from ._inputs import Columns
from ._options import check_options, remembered_options


class NMSResult(NamedTuple):
    """The boxes kept, in the order kept.

    For one image both fields are [K]. For a batch they are [B, K], padded with index -1 and
    score 0; select with `valid`, since -1 would index the last box.
    """

    indices: Array
    scores: Array

    @property
    def valid(self) -> Array:
        """The mask of entries that are not padding."""
        return self.indices >= 0


new_tuple = tuple.__new__  # NMSResult(...) takes twice as long


def run(
    boxes: Any, scores: Any, density: Any, extra: Any, classes: Any, given: tuple[Any, ...]
) -> NMSResult:
    """`given` holds the unchecked options, as `check_options` takes them."""
    if type(boxes) is not ndarray and is_tensor(boxes):
        import crowdnms._torch as tensors

        return tensors.suppress((boxes, scores, density, extra, classes), given)
    try:
        options = remembered_options(*given)
    except TypeError:
        options = None
    options = options or check_options(*given)
    # C++ refuses what is not ready to use, so the usual call skips all conversion.
    result = options.direct and suppress(options.plan, boxes, scores, density, extra, classes)
    if not result:
        result = _host.suppress(Columns(boxes, scores, density, extra, classes), options)
    return new_tuple(NMSResult, result)
