"""Reduces a list of dense gradients with one collective, and leaves the results in them."""

from collections.abc import Callable, Sequence

import torch
from horovod._roundel import Lasting
from horovod.torch import _streams
from horovod.torch._copies import copy_all, views_of
from horovod.torch._reduce_config import ReduceConfig

# A storage's references are its tensor's, and that of the Python object through which it is asked.
_OWN_REFERENCES = 2
# The CPU builds of an older PyTorch lack it.
_count_references = getattr(torch._C, "_storage_Use_Count", None)


def _unshared_storages(values: Sequence[torch.Tensor]) -> list[torch.UntypedStorage] | None:
    """None if another tensor may have the memory of one, which must then not change during the pass.

    Autograd takes a view for `.grad` with no copy, even while it passes the same memory on to other layers.
    """
    if _count_references is None:
        return None
    storages = [*map(torch.Tensor.untyped_storage, values)]
    is_shared = max([_count_references(each._cdata) for each in storages]) > _OWN_REFERENCES
    return None if is_shared else storages


class DenseReduction:
    """That of one bucket. It works where the gradients lie if it can, or else in a buffer of its own."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._buffer = torch.empty(0, device="cpu")
        self._lasting: Lasting | None = None
        self._views: list[torch.Tensor] = []
        # What the buffer was made for.
        self._form: tuple[object, ...] = ()
        self._last_stream: torch.cuda.Stream | None = None

    def start(self, values: list[torch.Tensor], config: ReduceConfig) -> Callable[[], None]:
        """Returns the function that waits for the results."""
        is_single = len(values) == 1
        if (is_single or values[0].is_cpu) and (storages := _unshared_storages(values)):
            if is_single:
                return config.start(values[0], self._name)
            if finish := config.start_concatenated(values, storages, self._name):
                return finish
        return self._start_in_buffer(values, config)

    def _start_in_buffer(self, values: list[torch.Tensor], config: ReduceConfig) -> Callable[[], None]:
        first = values[0]
        if (form := (first.dtype, first.device, *[each.shape for each in values])) != self._form:
            self._form, self._buffer = form, first.new_empty(sum(each.numel() for each in values))
            self._lasting = Lasting(self._buffer)
            self._views = views_of(self._buffer, [each.shape for each in values])
        # A capture begins on an idle GPU, and must not wait for a stream outside it.
        if not _streams.is_capturing():
            _streams.wait_for([self._last_stream], first)
        views = self._views
        copy_all(views, values)
        # Other ranks may reduce a single gradient where it lies.
        is_single = len(views) == 1
        finish = (
            config.start(views[0], self._name)
            if is_single
            else config.start(self._buffer, self._name, self._lasting)
        )

        def unpack() -> None:
            finish()
            copy_all(values, views)
            self._last_stream = _streams.current(_streams.record_use(self._buffer))

        return unpack
