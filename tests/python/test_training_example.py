"""A short run of examples/train_low_precision.py."""

import re
import runpy
import sys
from pathlib import Path

from matplotlib.image import imread

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "train_low_precision.py")


def test_all_recipes_learn_and_mxfp8_follows_bf16(tmp_path, monkeypatch, capsys):
    plot = tmp_path / "losses.png"
    options = ["--steps", "40", "--width", "32", "--layers", "1", "--plot", str(plot)]
    monkeypatch.setattr(sys, "argv", [EXAMPLE, *options])
    runpy.run_path(EXAMPLE, run_name="__main__")

    rows = re.findall(r"^(\w+) +([\d.]+) +[-+]", capsys.readouterr().out, re.MULTILINE)
    losses = {name: float(loss) for name, loss in rows}
    assert list(losses) == ["bf16", "mxfp8", "mxfp4"]
    assert max(losses.values()) < 4.8  # guessing has 5.5
    assert losses["mxfp4"] != losses["bf16"]
    assert abs(losses["mxfp8"] / losses["bf16"] - 1) < 0.01
    assert imread(plot).std() > 0
