"""Commands that were written for another launcher: horovodrun, and torchrun's variables."""

import re

import pytest

from harness import manifests
from harness.manifests import pod_spec

SHOW = 'echo "rank $HOROVOD_RANK of $HOROVOD_SIZE fuses $HOROVOD_FUSION_THRESHOLD"'
FLAGS = "-np 8 -H gpu1:4,gpu2:4 --fusion-threshold-mb 1"

DDP = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([float(dist.get_rank())])).backward()
    print("gradient", model.module.weight.grad.item(), "at port", os.environ["MASTER_PORT"])
    dist.barrier()
    if FAIL_ONCE and dist.get_rank() == 0 and not os.path.exists("/dev/shm/failed"):
        open("/dev/shm/failed", "w").close()
        os._exit(1)
    dist.barrier()
    dist.destroy_process_group()
"""


def logs(job, replicas):
    return "".join(job.log(index) for index in range(replicas))


def test_a_command_that_begins_with_horovodrun_runs_once_for_each_rank(submit):
    commands = {
        "bare": ["horovodrun", *FLAGS.split(), "sh", "-c", SHOW],
        "path": ["/opt/conda/bin/horovodrun", *FLAGS.split(), "sh", "-c", SHOW],
        "shell": ["sh", "-c", f"cd / && horovodrun {FLAGS} sh -c '{SHOW}'"],
    }
    jobs = [submit(manifests.job(name, command, replicas=2)) for name, command in commands.items()]
    for job in jobs:
        job.until_phase("Complete")
        assert re.findall(r"rank (\d) of 2 fuses 1048576", logs(job, 2)) == ["0", "1"]
        assert "-np 8 is ignored" in job.log(0)


def test_each_process_gets_torchruns_variables_unless_the_template_sets_them(submit):
    names = [
        "RANK",
        "WORLD_SIZE",
        "LOCAL_RANK",
        "LOCAL_WORLD_SIZE",
        "GROUP_RANK",
        "MASTER_ADDR",
        "MASTER_PORT",
    ]
    show = "echo place " + " ".join(f"${name}" for name in names)
    manifest = manifests.job("net", ["sh", "-c", show], replicas=2, slotsPerWorker=2)
    pod_spec(manifest)["containers"][0]["env"] = [{"name": "MASTER_PORT", "value": "29500"}]
    job = submit(manifest)
    address = job.until_phase("Complete")["membership"]["members"][0]["address"]
    expected = [f"{rank} 4 {rank % 2} 2 {rank // 2} {address} 29500" for rank in range(4)]
    assert sorted(re.findall("place (.*)", logs(job, 2))) == expected


def test_a_plain_ddp_script_runs_and_is_restarted_in_place(submit, python_job):
    job = submit(*python_job(DDP.replace("FAIL_ONCE", "True"), replicas=2))
    assert job.until_phase("Complete")["restarts"] == 1
    assert job.log(0).count("gradient 0.5 ") == 2


@pytest.mark.alone
def test_ddp_jobs_on_one_nodes_network_get_ports_of_their_own(namespace, submit, python_job):
    node = namespace.get("nodes")["items"][-1]["metadata"]["labels"]["kubernetes.io/hostname"]
    jobs = []
    for name in ("first", "second"):
        code, manifest = python_job(DDP.replace("FAIL_ONCE", "False"), name, replicas=2, backoffLimit=0)
        pod_spec(manifest).update(hostNetwork=True, nodeSelector={"kubernetes.io/hostname": node})
        jobs.append(submit(code, manifest))
    for job in jobs:
        job.until_phase("Complete")
    assert len({re.search(r"gradient 0.5 at port (\d+)", job.log(0))[1] for job in jobs}) == 2
