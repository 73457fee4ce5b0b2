"""FSDP2 with checkpoints. e2e/long/test_sharded_state.py has more ranks, and faults."""

import json
import signal

from harness.cluster import eventually
from harness.sharded import ShardedRuns


def test_two_ranks_save_their_shards_as_they_train_and_at_a_stop_and_one_goes_on(tmp_path):
    runs = ShardedRuns(tmp_path)
    with runs.start("-np 2", STEPS=100_000, PAUSE=0.05, ROUNDEL_CHECKPOINT_INTERVAL=1) as process:
        try:
            eventually("a checkpoint", lambda: runs.steps() or process.poll(), seconds=120)
        finally:
            process.send_signal(signal.SIGTERM)
        output, _ = process.communicate()
    assert process.returncode == 143, output
    *earlier, stopped = runs.steps()
    # The commit at which the ranks stop does not return.
    assert earlier and f"at step {stopped - 1}\n" in output and f"at step {stopped}\n" not in output, output
    parts = json.loads(max(runs.folder.glob("*.json")).read_text())["tensors"]["model.2.weight"]["parts"]
    assert [(each["file"].split(".")[2], each["shard"]["shape"]) for each in parts] == [
        ("rank-0", [3, 12]),
        ("rank-1", [2, 12]),
    ]

    assert f"from step {stopped} on 1" in runs.finish(1, STEPS=stopped + 2)
    runs.assert_like_unsharded(stopped + 2)
