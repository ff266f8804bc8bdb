import shutil
from html.parser import HTMLParser

import pytest

import fedpriv
from fedpriv.reports.plots import Axis, Plot, Series
from fedpriv.reports.run_page import report_page

pytestmark = pytest.mark.draws

HOSTILE = "<script>alert(1)<b> & $x^2$ =1+1"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def runs(orders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    config, quick = orders(folder, 1500), {"seed": 0, "training.rounds": 4}
    calibrated = {"calibration.records": 100, "calibration.epsilon": 2}
    settings = {
        HOSTILE: quick | {"data.public": True},
        "central": quick | calibrated | {"privacy.mechanism": "bisr"},
        "open": quick | {"privacy.mechanism": "none", "data.target": "total"},
    }
    return [fedpriv.run(config, s, out=folder / name, workers=0) for name, s in settings.items()]


def test_every_run_has_its_page(runs):
    local, central, reference = (Page(run.folder / "report.html") for run in runs)
    assert f"{runs[0].summary['accuracy']:.1%}" in local.text
    for words in ("The server is not trusted", "54.6 times", "protects nobody", "no guarantee"):
        assert words in local.text
    assert all(label in local.text for label in ("Round", "Uplink ("))
    # Each local client reports once, so its ε never changes.
    assert "ε spent" in central.text and "ε spent" not in local.text
    assert "zero-out adjacency" in central.text and "Reliability" in central.text
    assert "no privacy guarantee" in reference.text and "Test RMSE" in reference.text
    assert [page.tags.count("svg") for page in (local, central, reference)] == [10, 7, 10]
    assert "different trust" not in local.text + central.text


def test_a_private_page_gives_errors_parts_and_the_unit(runs, monkeypatch):
    summary, page = runs[1].summary, Page(runs[1].folder / "report.html")
    after = summary["calibration"]["after"]
    assert f"{summary['accuracy']:.1%} ± {summary['errors']['accuracy']:.1%}" in page.text
    assert f"{after['ece']:.3f} ± {after['errors']['ece']:.3f}" in page.text
    assert f"per {summary['privacy']['unit']}" in page.text and "no guarantee" not in page.text
    assert all(part in page.text for part in ("training", "testing", "calibration"))
    assert not any(text in page.text for text in ("each test client", "Worst tenth", "Failed"))
    drawn = {}
    monkeypatch.setattr(
        Plot, "svg", lambda plot: drawn.update({(plot.x.label, plot.y.label): plot})
    )
    report_page([runs[1].folder])
    errors = [line["errors"]["loss"] for line in runs[1].history if "errors" in line]
    assert errors and drawn["Round", "Test loss"].series[0].spread == errors


@pytest.mark.parametrize(("points", "band"), [(5, False), (50, True)])
def test_errors_are_bars_on_few_points_and_a_band_on_many(points, band):
    series = Series("", range(points), [1.0] * points, [0.1] * points)
    assert ("opacity: 0.2" in Plot([series], Axis("x"), Axis("y")).svg()) == band


@pytest.mark.slow
def test_an_overlay_is_self_contained_and_keeps_names_as_text(runs, cli, tmp_path):
    out = tmp_path / "all.html"
    assert cli(
        "report",
        *(run.folder for run in runs),
        "--out",
        out,
        "--plots",
        tmp_path / "plots",
        "--json",
    ).json["runs"]
    assert len(list(tmp_path.glob("plots/*.pdf"))) == Page(out).tags.count("svg")
    page = Page(out)
    assert "rest on different trust" in page.text
    assert page.text.count(f"{HOSTILE} (local)") == 6 + 3  # the curves, and the diagnostics
    assert not {"script", "b", "link", "img"} & set(page.tags)
    assert page.links and all(link.startswith("#") for link in page.links)


def test_runs_of_one_name_are_told_apart(runs, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for parent in "ab":
        shutil.copytree(runs[2].folder, f"{parent}/run")
    assert cli("report", "a/run", "b/run", "a/../a/run").out == "report.html\n"
    text = Page(tmp_path / "report.html").text
    assert "2 runs compared" in text and "a/run" in text and "b/run" in text


def test_mistakes_are_named(runs, cli, tmp_path):
    copy = shutil.copytree(runs[2].folder, tmp_path / "copy")
    assert "no finished run" in cli("report", tmp_path).refusal()
    assert "destroy" in cli("report", copy, "--out", copy / "summary.json").refusal()
    assert "no folder" in cli("report", copy, "--out", tmp_path / "a/b.html").refusal()
    (copy / "summary.json").write_text('{"format": 1}')
    assert "damaged" in cli("report", copy).refusal()
