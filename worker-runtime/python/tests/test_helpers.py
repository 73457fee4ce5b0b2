"""`horovod.common.util`, boolean variables and `horovod.data`."""

import os

import pytest
from horovod._roundel import flag
from horovod.common import util
from horovod.data import AsyncDataLoaderMixin, BaseDataLoader


def test_small_helpers(monkeypatch):
    assert util.split_list([1, 2, 3, 4, 5], 3) == [[1, 2], [3, 4], [5]]
    assert [number for number in range(9) if util.num_rank_is_power_2(number)] == [1, 2, 4, 8]
    versions = ["2.9", "2.10.0rc1", "2.10.1+cpu", "10"]
    assert [util.is_version_greater_equal_than(each, "2.10.0") for each in versions] == [
        False,
        True,
        True,
        True,
    ]
    assert util.extension_available("torch") and not util.extension_available("pytest")
    monkeypatch.setenv("OLD", "old")
    with util.env(OLD="new", NEW="new", HOME=None):
        assert os.environ["OLD"] == os.environ["NEW"] == "new" and "HOME" in os.environ
    assert os.environ["OLD"] == "old" and "NEW" not in os.environ


def test_a_boolean_variable_has_many_spellings_and_refuses_the_rest(monkeypatch):
    def read(text, default):
        monkeypatch.setenv("ROUNDEL_SAMPLE", text)
        return flag("ROUNDEL_SAMPLE", default)

    assert not flag("ROUNDEL_SAMPLE") and flag("ROUNDEL_SAMPLE", default=True)
    assert all(read(text, False) for text in ["1", "true", "True", "YES", " on "])
    assert not any(read(text, True) for text in ["0", "false", "FALSE", "No", "off", ""])
    for text in ["2", "flase", "n"]:
        with pytest.raises(ValueError, match=f"ROUNDEL_SAMPLE must be .*, not '{text}'"):
            read(text, False)


class Loader(BaseDataLoader):
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def _iterate(self):
        return (6 // batch for batch in self.batches)

    def _process_batch(self, batch):
        return -batch


class AsyncLoader(AsyncDataLoaderMixin, Loader):
    pass


@pytest.mark.parametrize("ahead", [0, 1, 64])
def test_an_async_loader_gives_each_pass_whole_and_passes_errors_on(ahead):
    loader = AsyncLoader(ahead, batches=[1, 2, 3])
    assert [*loader, *loader] == [*Loader([1, 2, 3])] * 2 == [-6, -3, -2] * 2
    loader.close_async_loader()
    with pytest.raises(ZeroDivisionError):
        [*AsyncLoader(ahead, batches=[1, 0])]
