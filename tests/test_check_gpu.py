from pathlib import Path

from posx.training import stack
from scripts.check_gpu import main

QUICK = ["--only", "against_cpu", "stacked", "--encodings", "t5"]


def test_the_report_has_each_part_and_a_fault_fails_it(device, monkeypatch):
    assert main([*QUICK, "--device", device]) == 0
    assert Path("results/gpu-report.md").read_text().count("| t5 |") == 2
    monkeypatch.setattr(stack, "muon_step", lambda *_: None)
    assert main([*QUICK, "--device", device]) == 1
    report = Path("results/gpu-report.md").read_text()
    assert "## against_cpu: passed" in report and "## stacked: FAILED" in report
