"""`horovod.dlpack`, on the exports of real frameworks in host memory."""

import gc
import threading
import weakref

import horovod.dlpack as hvd
import numpy as np
import pytest
import torch


class Exporter:
    """Exports an array as NumPy does, and notes what it was asked for."""

    def __init__(self, array):
        self.array, self.asked = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        self.asked.append(options)
        return self.array.__dlpack__(**options)


class OldExporter(Exporter):
    """A framework from before DLPack 1.0."""

    def __dlpack__(self, *, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, OldExporter])
def test_versioned_and_unversioned_exports_are_reduced_in_place(wrap):
    array = np.ones((2, 3), "float32")
    tensor = wrap(array)
    assert hvd.allreduce_(tensor, op=hvd.Sum) is tensor
    assert (array == hvd.size()).all()


def test_the_versioned_capsule_is_asked_for_first():
    exporter = hvd.allreduce_(Exporter(np.ones(2)))
    assert exporter.asked[0]["max_version"][0] == 1


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="it exports nothing read-only")
def test_a_read_only_export_is_read_and_never_written():
    frozen = np.full(2, hvd.rank())
    frozen.flags.writeable = False
    for call in (hvd.allreduce_, hvd.reducescatter_, lambda array: hvd.broadcast_(array, 0)):
        with pytest.raises(BufferError, match="read-only"):
            call(frozen)
    gathered = hvd.allgather(frozen, lambda shape: np.empty(shape, frozen.dtype))
    assert gathered.tolist() == np.repeat(range(hvd.size()), 2).tolist()
    with pytest.raises(BufferError, match="read-only"):
        hvd.allgather(np.ones(1), lambda shape: np.broadcast_to(np.zeros(shape), shape))


def test_an_axis_of_one_row_may_have_any_stride_and_a_view_any_offset():
    whole = np.ones((3, 4))
    hvd.allreduce_(whole[1:2, 1:3], op=hvd.Sum)
    assert whole.sum() == 10 + 2 * hvd.size() and (whole[1, 1:3] == hvd.size()).all()


def test_empty_runs_on_the_calling_thread_and_its_mistakes_do_no_harm():
    threads = []

    def empty(shape):
        threads.append(threading.current_thread())
        return np.empty(shape, "int8")

    with pytest.raises(ValueError, match="input's type and device"):
        hvd.allgather(np.ones(2), empty)
    assert threads == [threading.current_thread()]
    assert hvd.allreduce_(np.ones(1), op=hvd.Sum) == hvd.size()


def test_an_import_is_given_back():
    array = np.ones(2)
    alive = weakref.ref(hvd.allreduce_(array))
    del array
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "tensor, error, words",
    [
        ([1], TypeError, "Expected a tensor with __dlpack__, not list"),
        (np.ones(1, "complex64"), ValueError, "type complex64 are not supported"),
        (np.ones(1, "uint32"), ValueError, "type uint32 are not supported"),
        (np.ones(4)[::2], ValueError, "must be contiguous"),
    ],
)
def test_what_cannot_be_imported_is_named(tensor, error, words):
    with pytest.raises(error, match=words):
        hvd.allreduce_(tensor)
