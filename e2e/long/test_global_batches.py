"""A disturbed run is the same experiment, under horovodrun."""

import pytest

from harness import batches
from harness.environments import RANK_SUITES, run_in

pytestmark = pytest.mark.timeout(900)


def test_a_map_style_data_set_ends_where_one_calm_rank_ends_through_4_2_3_1_and_4_ranks(tmp_path):
    batches.require_close_to_one_calm_rank(batches.through_all_sizes(tmp_path))


def test_the_loops_hold_on_one_rank_which_has_no_reducer():
    (suite,) = (str(each) for each in RANK_SUITES if each.name == "test_global_batches.py")
    need_peers = "bucket", "slow_rank", "ranks_that_part", "collective", "clip_early"
    options = ["-xq", "--noconftest", "-p", "no:cacheprovider", "-k", f"not ({' or '.join(need_peers)})"]
    source = f"import horovod.torch as hvd, pytest; hvd.init(); exit(pytest.main({[*options, suite]}))"
    assert " passed" in run_in(None, 1, "-c", source)


def test_20_kills_at_a_constant_size_leave_the_bits_of_the_calm_run(tmp_path):
    batches.require_calm_bits_through_kills(tmp_path, 20)
