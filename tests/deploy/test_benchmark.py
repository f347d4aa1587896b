"""That the benchmark works; nothing here depends on a time."""

import pytest


@pytest.mark.release
def test_ours_and_stock_agree_in_every_runtime(capsys, monkeypatch):
    for package in "tf2onnx", "onnxruntime", "ai_edge_litert":
        pytest.importorskip(package)
    import deploy

    monkeypatch.setattr(deploy, "LAYERS", 1)
    deploy.main(["--units", "4", "--steps", "1", "--rounds", "1"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1] for row in rows] == ["ONNX Runtime", "LiteRT", "LiteRT, int8", "SavedModel"]


@pytest.mark.release
def test_a_frozen_model_and_its_peers_agree(capsys):
    for package in "tf2onnx", "onnxruntime", "ai_edge_litert":
        pytest.importorskip(package)
    import frozen

    frozen.main(["--only", "SimpleRNN", "--rounds", "1"])
    assert capsys.readouterr().out.count("| SimpleRNN 32 | ") == 2
