import csv

import polars as pl
import pytest

from rankd.errors import RankdError
from rankd_training.io.output import check_output, write_scores

FORMULAS = [
    "=1+1",
    "+A1",
    "-2+3",
    "@A1",
    "-e5",
    " +A1",
    "+\ncmd|'/c calc'!A0",
    "\n=1",
    "\r=1",
    "\tx",
    "-2\n+A1",
    "＝1+1",
]
HARMLESS = ["-2.5", "+7", "-1e-05", "-.5", "-1.234,5", "-5%", "-", "a-b", "a=b", "two\nlines", "007", "'quoted"]


def written(path, rows):
    write_scores(path, rows, pl.DataFrame({"score": [-0.5] * len(rows)}))
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
@pytest.mark.parametrize(
    "dtype", [pl.String, pl.Categorical, pl.Enum(FORMULAS + HARMLESS)], ids=["text", "categories", "enum"]
)
def test_a_spreadsheet_runs_no_cell_and_numbers_stay_numbers(tmp_path, name, dtype):
    rows = written(tmp_path / name, pl.DataFrame({"title": pl.Series([*FORMULAS, *HARMLESS, None], dtype=dtype)}))
    assert rows[1:] == [[cell, "-0.5"] for cell in [*(f"'{cell}" for cell in FORMULAS), *HARMLESS, ""]]


def test_a_spreadsheet_runs_no_column_name(tmp_path):
    header, _ = written(tmp_path / "out.csv", pl.DataFrame({name: [1] for name in FORMULAS + HARMLESS}))
    assert header == [*(f"'{name}" for name in FORMULAS), *HARMLESS, "score"]


@pytest.mark.parametrize(
    ("kind", "name", "endings"),
    [("scores", "out.csv.gz", ".csv, .tsv"), ("page", "out.HTML", ".html"), ("plot", "out.svg", ".png, .svg or .pdf")],
)
def test_an_unusable_output_path_is_refused_before_the_work(tmp_path, kind, name, endings):
    check_output(None, kind=kind)
    check_output(tmp_path / name, kind=kind)
    with pytest.raises(RankdError, match=f"ends in {endings}"):
        check_output(tmp_path / "out.dat", kind=kind)
    (tmp_path / "taken" / name).mkdir(parents=True)
    for folder in ("absent", "taken"):
        with pytest.raises(RankdError, match="a file in a folder that exists"):
            check_output(tmp_path / folder / name, kind=kind)
    (tmp_path / name).touch()
    with pytest.raises(RankdError, match="is also an input"):
        check_output(tmp_path / name, [tmp_path / name], kind=kind)
