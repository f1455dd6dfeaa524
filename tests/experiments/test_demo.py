import json

import experiments.demo


def test_the_demo_compares_three_models_and_its_export_audits_alike(redoubt, tmp_path, monkeypatch):
    tiny = ("--data.flows", "300", "--data.batch_size", "32", "--model.width", "16", "--model.blocks", "1")
    monkeypatch.setattr(experiments.demo, "_SMALL", (*tiny, "--trainer.max_epochs", "3"))
    table = redoubt("demo", "--run", tmp_path)
    assert all(word in table for word in ("simulated", "Standard", "GTCSAT", "TrafficCSAT"))
    assert (tmp_path / "report.html").exists()
    tested = json.loads((tmp_path / "TrafficCSAT" / "results.json").read_text())
    assert f"{tested['attacks']['traffic']['asr']:.2%}" in table

    redoubt("export", "--run", tmp_path / "TrafficCSAT", "--output", tmp_path / "a.onnx")
    data = ("--data", "SimulatedCloud", "--data.flows", 300, "--attacks.traffic.queries", 8)
    redoubt("audit", tmp_path / "a.onnx", *data, "--run", tmp_path / "audit")
    audited = json.loads((tmp_path / "audit" / "results.json").read_text())
    assert audited["clean"]["confusion"] == tested["clean"]["confusion"]
    assert list(audited["attacks"]) == ["idsgan", "noise", "traffic"]
