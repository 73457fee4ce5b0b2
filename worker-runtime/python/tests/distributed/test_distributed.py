"""The torch.distributed back end, from its start to its end. e2e/long/test_distributed.py has more."""

from harness.distributed import SUITES, train_through_kills
from harness.environments import assert_suites_pass


def test_the_suites_pass_on_every_rank():
    assert_suites_pass(None, 3, *SUITES)


def test_ddp_goes_through_a_kill_and_a_join_to_the_weights_of_one_calm_process(tmp_path):
    train_through_kills(tmp_path, ["plain:backward"])


def test_a_rank_that_has_finished_lets_two_others_talk_and_fails_one_that_waits_for_it(run):
    source = """
        import horovod.torch as hvd, pytest, torch, torch.distributed as dist
        hvd.init()
        dist.init_process_group("roundel")
        dist.destroy_process_group()
        dist.init_process_group("roundel")
        if dist.get_rank() < 2:
            for _ in range(50):
                (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
            with pytest.raises(hvd.HorovodInternalError, match="shut"):
                dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
            print("talked")
    """
    code, output = run(3, source)
    assert (code, output.count("talked")) == (0, 2), output


def test_a_hang_is_reported_and_a_groups_timeout_ends_one(launch, monkeypatch, tmp_path):
    monkeypatch.setenv("HOROVOD_STALL_CHECK_TIME_SECONDS", "1")
    source = """
        import datetime, os, time, horovod.torch, torch, torch.distributed as dist
        dist.init_process_group("roundel")
        while dist.get_rank() and not os.path.exists("reported"):
            time.sleep(0.05)
        dist.barrier()
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=0.1))
        time.sleep(600) if dist.get_rank() else dist.all_reduce(torch.ones(1), group=hasty)
    """
    process = launch(2, source)
    assert any("1: [world.call0]" in line for line in process.stdout)
    (tmp_path / "reported").touch()
    output = process.stdout.read()
    assert process.wait() != 0 and "all_reduce timed out after 0.1 s" in output, output
