"""A commit never keeps what a peer's aborted kernel has passed on."""

import pytest

BLOCKING = {"HOROVOD_ENABLE_ASYNC_COMPLETION": "0"}

TRAINING = """
    from horovod.common._elastic_loop import run
    from horovod.common.elastic import ObjectState
    hvd.init()
    breaks = set(range(2, 12, 2)) if RANK == 1 else set()

    class State(ObjectState):
        def save(self):
            self.total = int(self.array.read()[0])
            if not 0 <= self.total <= 12:
                print("saved rubbish", flush=True)
                os._exit(3)
            super().save()

        def restore(self):
            super().restore()
            self.array = Array([self.total])

        def sync(self):
            hvd.broadcast_(self.array, 0)

        def export_commit(self):
            return super().export_commit()

    state = State(None, hvd.rank, total=0)
    state.array = Array([0])

    @run
    def train(state):
        while state.total < 12:
            state.array = Array([state.total + 1])
            if state.total in breaks:
                breaks.remove(state.total)
                driver.plant("link in the next collective")
            run_on_own_stream(state.array, MAX)
            state.commit()

    try:
        train(state)
    except hvd.HorovodInternalError:
        print("stopped at", state.total)
    else:
        print("total", state.total)
"""


@pytest.mark.parametrize("variables", [BLOCKING, {}], ids=["blocking", "early"])
def test_an_elastic_job_commits_no_rubbish(script, variables):
    code, output = script("-np 2 --min-np 1", TRAINING, **variables)
    assert code == 0 and output.count("total 12") == 2 and "saved rubbish" not in output, output


def test_a_checkpointed_job_of_fixed_size_commits_no_rubbish(script, tmp_path):
    code, output = script("-np 2", TRAINING, ROUNDEL_CHECKPOINT=str(tmp_path / "checkpoints"))
    assert code == 0 and output.count("stopped at 2") == 2 and "saved rubbish" not in output, output
