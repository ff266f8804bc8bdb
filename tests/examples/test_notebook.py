import json
import tempfile

import matplotlib
import matplotlib.pyplot as plt


def test_the_notebook_trains_from_a_frame_stops_and_plots(examples, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    matplotlib.use("agg")
    notebook = json.loads((examples / "notebook/data_frame.ipynb").read_text("utf-8"))
    names = {"__name__": "notebook"}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), cell["id"], "exec"), names)
    plt.close(names["figure"])

    summary, history = names["summary"], names["result"].history
    assert summary["accuracy"] > 0.78 and len(history) == summary["rounds"] < 100
    assert history[-2]["epsilon"] < 2 <= summary["privacy"]["epsilon"] < 4
    for axes, key in (("learned", "accuracy"), ("spent", "epsilon")):
        assert list(names[axes].lines[0].get_ydata()) == [line[key] for line in history]
