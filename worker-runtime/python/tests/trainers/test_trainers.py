"""Stock scripts for Hugging Face's Trainer and for Lightning. `e2e/long` has more faults and sizes."""

import pytest

from harness import trainers


@pytest.mark.timeout(600)
@pytest.mark.parametrize("library", trainers.LIBRARIES)
def test_a_kill_an_eviction_and_a_total_loss_leave_the_bits_and_logs_of_a_run_without_roundel(
    library, tmp_path
):
    trainers.require_calm_bits_through_faults(tmp_path, 3, library)
