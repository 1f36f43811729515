from service.evaluation.promotion import compute_fingerprints, mark_unseen


def test_fingerprints_ignore_case_and_whitespace(tmp_path):
    (tmp_path / "seen.bin").write_bytes(compute_fingerprints(["good film", "a plot"]))
    assert mark_unseen(tmp_path, ["GOOD  film", "Bad film"]) == [False, True]


def test_without_fingerprints_no_item_counts_as_unseen(tmp_path):
    assert mark_unseen(tmp_path, ["Bad film"]) == [False]
