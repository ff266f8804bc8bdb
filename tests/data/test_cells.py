"""Cells as people write them: quantities, dates, labels and ids."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedpriv import InputError
from fedpriv.data.tables.dates import read_date
from fedpriv.data.tables.numbers import is_number, read_number

YEAR = [datetime.date(2024, 1, 1), datetime.date(2024, 12, 31)]
DATED = {"bounds": {"x": YEAR}, "categories": {"y": [0, 1]}}


def table(xs, ys=None):
    ys = ys or [n % 2 for n in range(len(xs))]
    return "x\ty\n" + "".join(f"{x}\t{y}\n" for x, y in zip(xs, ys, strict=True))


def days_of_2024(dataset):
    return ((dataset.train.inputs[:, 0] + 1) * 365 / 2).round(2).tolist()


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *[(cell, 12.5) for cell in ("12.5%", "12,5 %", "%12.5", "１２．５％", "₹12.5", "12,50 zł")],
        *[(cell, -1200.5) for cell in ("-₩1,200.5", "₪-1200.5", "(R$ 1.200,50)", "1 200,5 kr-")],
        ("₹1,20,000", 120_000),
        ("CHF 1'200.50", 1200.5),
    ],
)
def test_a_unit_beside_a_number_is_dropped(cell, value):
    assert value in read_number(cell)


@pytest.mark.parametrize("cell", ["%", "₹", "PC 317", "5%5", "₹5₹", "1₹2", "krona", "5 kg"])
def test_other_text_is_no_number(cell):
    assert not is_number(cell)


@pytest.mark.parametrize("form", ["{}%", "₦{}", "{} €"])
def test_a_target_with_a_unit_is_a_quantity(load, form):
    schema = load(table(range(40), [form.format(10 + n) for n in range(40)])).schema
    assert (schema.classes, schema.target_shift, schema.target_scale) == ((), 29.5, 19.5)


@given(st.datetimes(datetime.datetime(1000, 1, 1)))
def test_a_moment_is_the_same_in_every_spelling(moment):
    moment = moment.replace(microsecond=0)
    days = (moment - datetime.datetime(1970, 1, 1)) / datetime.timedelta(days=1)
    for form in ("%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %I:%M:%S %p", "%d %b %Y %X", "%B %d, %Y %X UTC"):
        assert read_date(moment.strftime(form)) == pytest.approx((days, days), abs=1e-7)
    assert read_date(moment.strftime("%d/%m/%Y %X+06:00"))[0] == pytest.approx(days - 0.25)
    assert read_date(moment.strftime("%m-%d-%Y %X"))[1] == pytest.approx(days)


def test_dates_are_a_quantity_between_two_dates(load, notices):
    cells = ["2024-01-02", "3 Feb 2024", "04.03.2024", "2024-01-01T12:00", "45293", "2031-01-01"]
    assert days_of_2024(load(table(cells), DATED)) == pytest.approx([1, 33, 63, 0.5, 1, 365])
    assert "1 cell is clipped" in notices()
    learnt = load(table(cells[:3])).schema.columns
    assert learnt["bounds"] == [["x", [19724, 19786]]] and not learnt["categories"]


def test_day_and_month_are_never_swapped_in_silence(load):
    swappable, settled = table(["02/01/2024", "03/04/2024"]), table(["02/01/2024", "13/04/2024"])
    for content, bounds in ((swappable, None), (swappable, DATED), (settled, DATED)):
        with pytest.raises(InputError, match=r"line 2: '02/01/2024' .* Set date_order ="):
            load(content, bounds)
    assert days_of_2024(load(swappable, DATED, date_order="day-first")) == [1, 93]
    assert days_of_2024(load(swappable, DATED, date_order="month-first")) == [31, 63]
    assert load(settled).schema.columns["dates"] == {"x": "day-first"}
    with pytest.raises(InputError, match="with the day first and with the month first"):
        load(table(["13/01/2024", "01/13/2024"]))


@pytest.mark.parametrize(
    ("ends", "words"), [(YEAR[::-1], "reversed"), (["01/02/2024", "2025-01-01"], "two ways")]
)
def test_a_wrong_range_of_dates_is_refused(load, ends, words):
    with pytest.raises(InputError, match=words):
        load(table(YEAR), DATED | {"bounds": {"x": ends}})


@pytest.mark.parametrize(
    ("categories", "cells"),
    [
        ([0, 1], ["0.000", "1.000"]),
        ([0, 1], ["False", "TRUE"]),
        ([0, 1], ["0.000000000000000000e+00", "1.000000000000000000e+00"]),
        ([False, True], ["0", "1"]),
        ([0.25, 0.5], ["0,25", ".50"]),
        ([1, 1000], ["1.000", "1,000"]),
        (["a", "A"], ["a", "A"]),
        (["-", "NA"], ["-", "NA"]),
        (["no", "yes"], ["No.", "ＹＥＳ"]),
    ],
)
def test_labels_match_their_categories(load, categories, cells):
    bounds = {"bounds": {"x": [0, 1]}, "categories": {"y": categories}}
    assert load(table([0, 1], cells), bounds).train.targets.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["+", "-", "?"], ("+", "-")),
        (["++", "+", "-", "--"], ("+", "++", "-", "--")),
        (["EU", "NA", ""], ("EU", "NA")),
        (["no", "yes", "-"], ("no", "yes")),
    ],
)
def test_a_mark_for_a_missing_cell_may_be_a_class(load, cells, classes):
    assert load(table(range(len(cells)), cells)).schema.classes == classes


def test_spellings_that_are_merged_are_named_with_the_remedy(load, notices):
    assert load(table(["m", "M", "M", "f"])).schema.columns["categories"] == [["x", ["f", "M"]]]
    assert "one category: 'M', 'm'. To keep them apart, list each under [categories]" in notices()


def test_a_target_outside_its_bounds_gets_a_notice(load, notices):
    load(table([0, 1, 1], [10, 11, -4]), {"bounds": {"x": [0, 1], "y": [0, 10]}})
    assert "2 rows are outside the target's bounds" in notices() and "line 3: '11'" in notices()


@pytest.mark.parametrize("rounded", ["4.02E+15", "5,12346E+11", "9e+17"])
def test_ids_that_a_spreadsheet_rounded_are_refused(load, rounded):
    with pytest.raises(InputError, match=r"line 3: .* is an id that was rounded"):
        load(f"id;x;y\n1;1;a\n{rounded};2;b\n", client_column="id")


def test_ids_that_only_look_rounded_are_kept(load, tmp_path):
    ids = ["1e+05", "12e45", "1.2345678901e+10"]
    content = "id,x,y\n" + "".join(f"{id},1,{n % 2}\n" for n, id in enumerate(ids))
    assert load(content, client_column="id").owners.max() == 2
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"id": [4e15, 4e15 + 1], "x": [0, 1], "y": [0, 1]}), path)
    assert load(path, client_column="id").owners.max() == 1
    pq.write_table(pa.table({"id": [4e17, 5e17], "x": [0, 1], "y": [0, 1]}), path)
    with pytest.raises(InputError, match="rounded"):
        load(path, client_column="id")


@pytest.mark.parametrize(
    "bounds", [None, {"bounds": {"x": [0, 9000]}, "categories": {"y": [0, 1]}}]
)
def test_one_decimal_comma_rescales_no_column(load, bounds):
    cells = [f"{1 + n % 8}.{125 + n}" for n in range(40)]
    clean, odd = (load(table([first, *cells]), bounds) for first in ("1.5", "1,5"))
    assert odd.schema == clean.schema
    np.testing.assert_array_equal(odd.train.inputs, clean.train.inputs)


def test_a_declared_decimal_mark_settles_every_cell(load):
    content = table(["1.250", "2.500"])
    assert load(content, decimal=",").schema.columns["bounds"] == [["x", [1250, 2500]]]
    assert load(content, decimal=".").schema.columns["bounds"] == [["x", [1.25, 2.5]]]


def test_a_tab_separated_file_needs_no_quoting(load):
    notes = ['"so, she said', "plain", 'a 6" nail', '"quoted\tcell"', '"two\nlines"', '"open']
    found = load(table(notes)).schema.columns["categories"][0][1]
    assert set(found) == {*notes[:3], "quoted cell", "two lines", '"open'}
