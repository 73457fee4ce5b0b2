"""horovodrun with hosts that come and go. Each name for this machine is a host of its own."""

import os
import re
import signal
import subprocess
import sys

import pytest

from harness.cluster import REPOSITORY, eventually

TRAINER = [sys.executable, str(REPOSITORY / "e2e/cluster/elastic_trainer.py")]


class Launcher:
    def __init__(self, folder):
        self.folder = folder
        self.process = None

    def offer(self, *hosts):
        (self.folder / "new").write_text("\n".join(hosts))
        (self.folder / "new").replace(self.folder / "hosts")

    def start(self, flags, command=TRAINER):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["horovodrun", "--host-discovery-script", "cat hosts", *flags.split(), *command],
                cwd=self.folder,
                env=os.environ | {"FLAGS": str(self.folder)},
                stdout=log,
                stderr=log,
            )

    def log(self):
        return (self.folder / "log").read_text()

    def until(self, pattern):
        start = len(self.log())
        eventually(pattern, lambda: re.search(pattern, self.log()[start:]), seconds=60)

    def steps(self, tag):
        return [int(step) for step in re.findall(rf"\[{tag}\]<stdout>:step (\d+)", self.log())]

    def finish(self, ranks):
        (self.folder / "finish").touch()
        assert self.process.wait(60) == 0
        weights = re.findall(r"weights .*", self.log())
        assert weights == weights[:1] * ranks


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.process.kill()
    launcher.process.wait()
    print(launcher.log()[-3000:])


def test_hosts_come_and_go_within_the_bounds_and_no_step_is_lost(launcher):
    launcher.offer("localhost:1")
    launcher.start("-np 2 --min-np 2 --max-np 3")
    launcher.until("too few slots")
    launcher.offer("localhost:1", "127.0.0.1:1")
    launcher.until("of 2")
    launcher.offer("localhost:1")
    launcher.until("too few slots")
    launcher.offer("localhost:1", "localhost:oops")
    launcher.until("Going on with the last hosts")
    launcher.offer("localhost:1", "127.0.0.2:8")
    launcher.until(r"step \d+ of 3")
    launcher.finish(3)
    assert launcher.steps(0) == list(range(1, len(launcher.steps(0)) + 1)) and " of 1\n" not in launcher.log()


@pytest.mark.parametrize("cooldown, ranks", [("", 1), ("--blacklist-cooldown-range 1 1", 2)])
def test_a_failed_host_is_banned_until_its_cooldown_ends(launcher, cooldown, ranks):
    launcher.offer("localhost", "127.0.0.1")
    launcher.start(f"-np 2 --min-np 1 {cooldown}")
    launcher.until("step 5")
    os.kill(int(re.search(r"\[0\]<stdout>:pid (\d+)", launcher.log())[1]), signal.SIGKILL)
    launcher.until(r"step \d+ of 1")
    launcher.until(rf"step \d+ of {ranks}")
    launcher.finish(ranks)
    assert "going on without localhost, where a process exited with code 137" in launcher.log()


def test_a_host_that_fails_before_it_has_the_state_is_tried_again_and_costs_no_reset(launcher):
    # It is admitted, as for a collective, and exits.
    fails = "from horovod.common._basics import init, engine; init(); engine(); exit('no room')"
    script = f'[ $HOROVOD_RANK = 0 ] || [ -e mended ] || exec "$0" -c "{fails}"; exec "$0" "$1"'
    launcher.offer("localhost")
    launcher.start("-np 1 --reset-limit 1", ["sh", "-c", script, *TRAINER])
    launcher.until("step 5")
    launcher.offer("localhost", "127.0.0.1")
    launcher.until(r"before it had the job's state. Trying it again in 2 s. Its last lines:\nno room")
    (launcher.folder / "mended").touch()
    launcher.until(r"step \d+ of 2")
    launcher.finish(2)


def test_a_bug_on_every_rank_ends_the_job(launcher):
    launcher.offer("localhost", "127.0.0.1")
    launcher.start("-np 2 --min-np 1 --blacklist-cooldown-range 1 1")
    launcher.until("step 5")
    for pid in re.findall(r"pid (\d+)", launcher.log()):
        os.kill(int(pid), signal.SIGUSR1)
    assert launcher.process.wait(60) == 1 and "Horovod detected that one or more" in launcher.log()


def test_the_reset_limit_ends_the_job(launcher):
    launcher.offer("localhost", "127.0.0.1")
    launcher.start("-np 2 --min-np 1 --reset-limit 0")
    launcher.until("step 5")
    launcher.offer("localhost")
    assert launcher.process.wait(60) == 1 and "--reset-limit of 0" in launcher.log()


@pytest.mark.parametrize(
    "hosts, flags, words",
    [
        ("localhost", "-np 2 --elastic-timeout 1", "too few slots for 1 s"),
        ("localhost:x", "-np 1", '"localhost:x" is not host:slots'),
        (None, "-np 1", "the host discovery script failed: it ended with exit status: 1"),
        ("localhost", "-np 1 --min-np 2", "--min-np must not be greater than -np"),
    ],
)
def test_a_job_that_cannot_start_says_why(launcher, hosts, flags, words):
    if hosts:
        launcher.offer(hosts)
    launcher.start(flags, ["true"])
    assert launcher.process.wait(60) > 0 and words in launcher.log()


def test_a_launcher_that_waits_for_hosts_can_be_interrupted(launcher):
    launcher.offer()
    launcher.start("-np 1", ["true"])
    eventually("the wait", lambda: "too few slots" in launcher.log())
    launcher.process.send_signal(signal.SIGINT)
    assert launcher.process.wait(60) == 130


def test_recoveries_leave_nothing_for_the_garbage_collector(launcher):
    source = """
import gc, os, torch, horovod.torch as hvd
hvd.init()
gc.disable()
model = torch.nn.Linear(2, 1)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters()))
descriptors = []

@hvd.elastic.run
def train(state):
    for step in range(3):
        if step == 2:
            descriptors.append(len(os.listdir("/proc/self/fd")))
            hvd.barrier()
            if hvd.rank() == 1 and len(descriptors) < 5:
                raise hvd.HorovodInternalError
        optimizer.zero_grad()
        model(torch.ones(2)).backward()
        optimizer.step()

train(hvd.elastic.TorchState(model, optimizer))
assert len(descriptors) == 5 and len(set(descriptors)) == 1, descriptors
"""
    launcher.offer("localhost:2")
    launcher.start("-np 2", [sys.executable, "-c", source])
    assert launcher.process.wait(60) == 0


FINE_TUNING = """
import os, sys, time, torch, horovod.torch as hvd
hvd.init()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model[1].parameters()))
# A worker that has yet to join has nobody to reduce this with.
model(torch.ones(2)).backward()

@hvd.elastic.run
def train(state):
    while not hvd.broadcast_object(os.path.exists("finish")):
        if state.step == 2 and sys.argv[1] == "group":
            optimizer.add_param_group({"params": [*model[0].parameters()]})
        if state.step == 2 and sys.argv[1] == "layer":
            model.append(torch.nn.Tanh())
        model.zero_grad()
        model(torch.randn(2) + hvd.rank()).backward()
        optimizer.step()
        state.step += 1
        print("step", state.step, "of", hvd.size(), flush=True)
        state.commit()
        time.sleep(0.02)

train(hvd.elastic.TorchState(model, optimizer, step=0))
print("weights", [each.tolist() for each in model.parameters()])
"""


@pytest.mark.parametrize(
    ("change", "sign", "ranks"),
    [
        ("group", r"step \d+ of 3", 3),
        ("layer", r'(?s)lacks the module "model.2".*going on without 127.0.0.2.*step', 2),
    ],
)
def test_a_joiner_takes_the_survivors_form_or_alone_is_turned_away(launcher, change, sign, ranks):
    launcher.offer("localhost", "127.0.0.1")
    launcher.start("-np 2 --min-np 2 --max-np 3", [sys.executable, "-c", FINE_TUNING, change])
    launcher.until("step 5")
    launcher.offer("localhost", "127.0.0.1", "127.0.0.2")
    launcher.until(sign)
    launcher.finish(ranks)
    assert launcher.steps(0) == list(range(1, len(launcher.steps(0)) + 1))


@pytest.mark.parametrize("commit_after_pass", [0, 2])
def test_a_peer_that_is_lost_inside_backward_costs_no_committed_pass(launcher, commit_after_pass):
    source = """
import os, signal, sys, torch, horovod.torch as hvd
hvd.init()
first_rank, commit_after = hvd.rank(), int(sys.argv[1])

def trained(wrap):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 300), torch.nn.Linear(300, 300)).double()
    optimizer = wrap(torch.optim.SGD(model.parameters(), 0.1, 0.9))

    def train(state):
        while state.batch < 12:
            if (first_rank, state.batch, wrap is distribute) == (1, 8, True):
                model[0].weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
            try:
                model(torch.full([2], state.batch).double()).square().mean().backward()
            except hvd.HorovodInternalError:
                print("raised by backward")
                raise
            state.batch += 1
            if state.batch % 3 == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
            if state.batch % 3 == commit_after and wrap is distribute:
                state.commit()

    state = hvd.elastic.TorchState(model, optimizer, batch=0)
    (hvd.elastic.run(train) if wrap is distribute else train)(state)
    return model.state_dict()

distribute = lambda optimizer: hvd.DistributedOptimizer(optimizer, backward_passes_per_step=3)
torch.testing.assert_close(trained(lambda optimizer: optimizer), trained(distribute))
"""
    launcher.offer("localhost", "127.0.0.1")
    launcher.start("-np 2 --min-np 1", [sys.executable, "-c", source, str(commit_after_pass)])
    assert launcher.process.wait(60) == 0 and "raised by backward" in launcher.log()
