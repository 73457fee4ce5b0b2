"""What a step that repeats the last one asks of the GPU, and its capture in a graph."""

import pytest

STEADY_STEP = """
    import torch, torch.distributed as dist, horovod.torch as hvd
    from harness import doubles
    from horovod.torch._reducer import reducer_of
    from torch.utils._python_dispatch import TorchDispatchMode

    doubles.pretend_torch_is_on_gpu(RANK)
    hvd.init()

    class Operators(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.allocating = []

        def __torch_dispatch__(self, operator, types, arguments, options=None):
            if not (operator.is_view or operator._schema.is_mutable):
                self.allocating.append(operator)
            return operator(*arguments, **options or {})

    def trainer(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for width in [1024] * 8))
        model, optimizer = wrap(model, torch.optim.SGD(model.parameters(), 0.01))

        def step():
            with Operators() as operators:
                optimizer.zero_grad()
                model(torch.ones(1, 1024)).sum().backward()
                optimizer.step()
            return operators.allocating

        return model, step

    dist.init_process_group("gloo", f"file://{os.environ['DOUBLE_FOLDER']}/store", rank=RANK, world_size=2)
    ddp, ddp_step = trainer(lambda model, sgd: (torch.nn.parallel.DistributedDataParallel(model), sgd))
    ddp_step(), ddp_step()
    ddp_buckets = len(ddp.reducer._get_zeros_like_grad_buckets())
    dist.destroy_process_group()
    _, plain_step = trainer(lambda *pair: pair)
    _, step = trainer(lambda model, sgd: (model, hvd.DistributedOptimizer(sgd)))
    step(), step()

    # The ranks' gradients are equal, so the step may go on with results that the GPU has yet to write.
    driver.mend(doubles.HOST_RUNS_DEFAULT_STREAM)
    names = "NCCL groups", "allocations ever", "pinned", "a copy to the host", "registered buffers"
    before = [driver.count(name) for name in names]
    driver.plant("stall in copies")
    number = np.zeros(1)
    driver.call("cuMemcpyDtoDAsync_v2", number.ctypes.data, number.ctypes.data, 8, 0)
    allocating = step()
    groups, *others = (driver.count(name) - count for name, count in zip(names, before))
    queries = driver.count("queries")
    time.sleep(1)
    queries = driver.count("queries") - queries
    driver.mend("stall in copies")
    assert allocating == plain_step(), "Roundel has allocated a tensor"
    assert 0 < groups <= ddp_buckets and others == [0, 0, 0, 0], (groups, ddp_buckets, others)
    assert queries < 1000, "the NCCL thread spins"
    engine().synchronize()
    driver.plant(doubles.HOST_RUNS_DEFAULT_STREAM)

    # A new membership or a new plan must not leave its buffers registered for good.
    registered = driver.count("registered buffers")
    reducer_of(hvd.global_process_set)._exchanges = None
    step()
    assert 0 < registered == driver.count("registered buffers")
"""


def test_a_step_ends_on_a_stalled_gpu_with_no_allocation_and_no_more_collectives_than_ddp(script):
    code, output = script("-np 2", STEADY_STEP, ROUNDEL_REQUIRE_NCCL="1", GLOO_SOCKET_IFNAME="lo")
    assert code == 0, output


CAPTURE = """
    import ctypes
    hvd.init()

    def captured(queue_work):
        driver.call("cuStreamBeginCapture_v2", STREAM, 0)
        try:
            queue_work()
        finally:
            driver.call("cuStreamEndCapture", STREAM, ctypes.byref(graph := ctypes.c_size_t()))
        return graph.value

    arrays = [Array(np.zeros(5)) for _ in range(2)]
"""


@pytest.mark.parametrize("completion", ["0", "1"])
def test_each_replay_of_a_graph_reduces_again_and_the_job_ends_with_the_graph_alive(script, completion):
    source = """
    start(Array([0.0], slow_by=100)).wait()
    inputs = np.zeros(5)

    def step():
        pending = []
        for array in arrays:
            driver.call("cuMemcpyHtoDAsync_v2", array.address, inputs.ctypes.data, inputs.nbytes, STREAM)
            pending.append(start(array, Operation.allreduce(ReduceSpec(ReduceOp.Average))))
        for work in pending:
            work.wait()

    graph = captured(step)
    assert not arrays[0].read().any()
    for number in range(1, 4):
        inputs[:] = 2 * number * RANK
        driver.call("cuGraphLaunch", graph, STREAM)
        assert all(set(array.read()) == {number} for array in arrays)
        assert hvd.allreduce_(Array([number]), op=hvd.Sum).read() == 2 * number
    """
    assert script("-np 2", CAPTURE + source, HOROVOD_ENABLE_ASYNC_COMPLETION=completion) == (0, "")


WARM_UP = "    hvd.allreduce_(Array([0.0]))\n"
BY_ALL = "    captured(lambda: start(arrays[0]).wait())\n"


@pytest.mark.parametrize(
    "flags, source, variables, words",
    [
        ("-np 2", BY_ALL, {}, "Run a few steps before the capture"),
        ("-np 2", WARM_UP + BY_ALL, {"GPU": "0"}, "only NCCL's collectives can be captured"),
        (
            "-np 2",
            WARM_UP + BY_ALL,
            {"ROUNDEL_CHECKPOINT": "/absent"},
            "is elastic or has checkpoints cannot capture",
        ),
        (
            "-np 2",
            WARM_UP + "    (captured if RANK else lambda work: work())(lambda: start(arrays[0]).wait())",
            {},
            "Mismatched use of CUDA graphs: run on rank 0, captured on rank 1",
        ),
    ],
    ids=["no warm-up", "no NCCL", "checkpoints", "on one rank"],
)
def test_a_capture_that_cannot_work_says_why(script, flags, source, variables, words):
    code, output = script(flags, CAPTURE + source, **variables)
    assert code == 1 and words in output and "VIOLATION" not in output, output
