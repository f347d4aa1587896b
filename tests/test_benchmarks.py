"""That the benchmark works; nothing here depends on a time."""

import harness
import numpy as np
import pytest
import run
import whole_programs
from support import ROOT, run_python


@pytest.mark.release
def test_all_contenders_agree_and_a_missing_one_is_skipped(monkeypatch, capsys):
    monkeypatch.setitem(harness.CONTENDERS, "Keras XLA", harness.Contender("none", ("absent",)))
    run.main(
        [
            "training",
            "forward",
            "lstm",
            "lstm-forward",
            "--shape",
            "3",
            "4",
            "2",
            "5",
            "--rounds",
            "1",
        ]
    )
    printed = capsys.readouterr().out
    rows = [line for line in printed.splitlines() if line.startswith("| 3, 4, 2, 5")]
    assert [row.split(" | ")[3] for row in rows] == ["skipped"] * 4
    assert "Keras XLA was skipped: `pip install absent`" in printed


@pytest.mark.release
def test_a_whole_program_is_timed_beside_keras(capsys):
    pytest.importorskip("jax")
    whole_programs.main(["--programs", "first_forecast", "--rounds", "1"])
    rows = [line for line in capsys.readouterr().out.splitlines() if "first_forecast" in line]
    assert [row.count("x |") for row in rows] == [2] * len(whole_programs.MEASURES)


@pytest.mark.parametrize("theirs", [[1.0, 2.1], [1.0, np.nan], [1.0]])
def test_a_disagreement_stops_the_run(theirs):
    with pytest.raises(SystemExit, match="disagree"):
        harness.check_agreement("case", "peer", [np.array(theirs)], [np.array([1.0, 2.0])])


@pytest.mark.release
def test_the_benchmark_of_cores_needs_no_framework():
    program = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import cases, cores, kernel_contender

        cores.main(["--shape", "3", "4", "2", "5", "--rounds", "1"])
        kernel_contender.c_api(cases.Case((3, 4, 2, 5), training=True))()
        assert not {"tensorflow", "keras"} & set(sys.modules)
    """
    printed = run_python(program, ROOT / "benchmarks")
    assert "| GRU at 3, 4, 2, 5 | 1 |" in printed
    assert "| LSTM at 3, 4, 2, 5 | 1 |" in printed
