"""Stock scripts for Hugging Face's Trainer and for Lightning, as jobs."""

import json

import pytest

from harness import trainers, trainers_on_lab
from harness.trainers_on_lab import TrainerJob

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize("library", trainers.LIBRARIES)
def test_20_kills_and_evictions_leave_the_bits_of_a_run_without_roundel(namespace, library, tmp_path):
    trainers_on_lab.require_calm_bits_through_faults(namespace, tmp_path, 20, library)


def test_a_worker_waits_at_a_size_that_would_change_the_batch_and_no_checkpoint_is_needed(
    namespace, tmp_path
):
    arguments = "transformers", "--exact", "--epochs=30"
    calm, _ = trainers.calm_run(tmp_path, 2, *arguments)
    job = TrainerJob(namespace, *arguments, "--pause=0.25", replicas=2, minReplicas=1, maxReplicas=4)
    job.until_training(2)
    namespace.kubectl("scale", "hvd/net", "--replicas=3")
    job.until_reason("Training", "leaves 1 worker waiting")
    for size in 4, 1:
        namespace.kubectl("scale", "hvd/net", f"--replicas={size}")
        job.until_training(size, 2)
    assert job.finish()["weights"] == pytest.approx(calm["weights"], abs=1e-9)
    assert job.status()["progress"]["stepsLost"] == 0


def test_a_trainer_that_cannot_be_protected_says_so_in_a_condition(namespace):
    options = json.dumps({"reload_dataloaders_every_n_epochs": 1})
    job = TrainerJob(namespace, "lightning", f"--options={options}", "--pause=1", replicas=1, minReplicas=1)
    condition = job.condition("Protected")
    assert condition["status"] == "False" and "reload_dataloaders_every_n_epochs" in condition["message"]
    assert job.finish()["digest"]
