"""A disturbed run is the same experiment. `e2e/long` has these with other data, and with more kills."""

from harness import batches


def test_a_stream_ends_where_one_calm_rank_ends_through_4_2_3_1_and_4_ranks(tmp_path):
    batches.require_close_to_one_calm_rank(batches.through_all_sizes(tmp_path, "--streamed"), "--streamed")


def test_kills_at_a_constant_size_leave_the_bits_of_the_calm_run(tmp_path):
    batches.require_calm_bits_through_kills(tmp_path, 2)
