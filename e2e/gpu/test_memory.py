"""A GPU that is full has not failed."""

import pytest

FRAMEWORK = """
    from types import SimpleNamespace as Stub
    free = lambda: driver.mend("full memory")
    stubs = {
        "torch": Stub(cuda=Stub(empty_cache=free)),
        "cupy": Stub(get_default_memory_pool=lambda: Stub(free_all_blocks=free)),
    }
    hvd.init()
    array = Array([RANK])
"""


@pytest.mark.parametrize(
    "framework, variables", [("torch", {}), ("cupy", {"GPU": "0"})], ids=["through NCCL", "through the host"]
)
def test_the_frameworks_cache_makes_room_for_a_result(script, framework, variables):
    source = f"""
    hvd.broadcast_(Array([0]), 0)
    sys.modules["{framework}"] = stubs["{framework}"]
    driver.plant("full memory")
    assert hvd.allgather(array, array.empty).read().tolist() == [0, 1]
    """
    code, output = script("-np 2", FRAMEWORK + source, **variables)
    assert code == 0, output


def test_the_frameworks_cache_makes_room_for_nccl_in_the_next_membership(script):
    source = """
    sys.modules["torch"] = stubs["torch"]
    driver.plant("full memory")
    try:
        hvd.allreduce_(array)
    except hvd.HorovodInternalError as error:
        print(type(error).__name__)
    hvd.shutdown()
    hvd.init()
    hvd.allreduce_(array)
    """
    assert script("-np 1", FRAMEWORK + source) == (0, "[0]<stdout>:HorovodInternalError\n")


def test_lack_of_memory_is_named_and_the_gpu_stays_usable(script):
    source = """
    hvd.allreduce_(array)
    driver.plant("full memory")
    try:
        hvd.allgather(array, array.empty)
    except hvd.HorovodInternalError as error:
        print(error)
    free()
    hvd.shutdown()
    hvd.init()
    assert hvd.allgather(array, array.empty).read().tolist() == [0]
    """
    code, output = script("-np 1", FRAMEWORK + source)
    assert code == 0 and "There is no GPU memory" in output and "The GPU has failed" not in output, output
