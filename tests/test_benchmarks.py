"""That the benchmark works; nothing here depends on a time."""

import harness
import numpy as np
import pytest
import run


@pytest.mark.slow
def test_all_contenders_agree_and_a_missing_one_is_skipped(monkeypatch, capsys):
    monkeypatch.setitem(harness.CONTENDERS, "Keras XLA", harness.Contender("none", ("absent",)))
    run.main(["training", "forward", "--shape", "3", "4", "2", "5", "--rounds", "1"])
    printed = capsys.readouterr().out
    rows = [line for line in printed.splitlines() if line.startswith("| 3, 4, 2, 5")]
    assert [row.split(" | ")[3] for row in rows] == ["skipped"] * 2
    assert "Keras XLA was skipped: `pip install absent`" in printed


@pytest.mark.parametrize("theirs", [[1.0, 2.1], [1.0, np.nan], [1.0]])
def test_a_disagreement_stops_the_run(theirs):
    with pytest.raises(SystemExit, match="disagree"):
        harness.check_agreement("case", "peer", [np.array(theirs)], [np.array([1.0, 2.0])])
