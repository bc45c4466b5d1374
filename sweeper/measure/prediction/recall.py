"""Remember what an operator made of some shapes, since torch's own cache of that is slow."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sweeper.core.internals import FakeTensor, Operator, fake_tensor, is_mutating

Layout = tuple[Any, ...]
_MOST_KEPT = 200_000
# By operator and arguments: the result's layout, and whether it is a view of the first argument.
_results: dict[tuple[object, ...], tuple[Layout, bool]] = {}


class _DependsOnValues(Exception):
    """A real tensor, or a fake one whose value is known."""


def recalled(operator: Operator) -> Callable[..., object]:
    """It gives what the operator would."""

    def call(*arguments: Any, **keywords: Any) -> object:
        first = arguments[0] if arguments else None
        if not isinstance(first, FakeTensor) or is_mutating(operator):
            return operator(*arguments, **keywords)
        try:
            key = operator, _described(arguments), _described(tuple(keywords.items()))
        except _DependsOnValues:
            return operator(*arguments, **keywords)
        if known := _results.get(key):
            layout, is_view = known
            return fake_tensor(first, layout, first.untyped_storage() if is_view else None)
        result = operator(*arguments, **keywords)
        if isinstance(result, FakeTensor) and result is not first and len(_results) < _MOST_KEPT:
            is_view = result.untyped_storage() is first.untyped_storage()
            is_whole = result.untyped_storage().nbytes() == result.nbytes
            if result.fake_device == first.fake_device and (is_view or is_whole):
                _results[key] = _layout(result), is_view
        return result

    return call


def _layout(x: Tensor) -> Layout:
    return x.shape, x.stride(), x.storage_offset(), x.dtype


def _described(value: Any) -> object:
    if isinstance(value, Tensor):
        if not isinstance(value, FakeTensor) or value.constant is not None:
            raise _DependsOnValues
        return _layout(value)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value), value
