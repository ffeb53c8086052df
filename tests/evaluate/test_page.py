"""The HTML report, in Chromium."""

import re
import subprocess
from html import escape

import polars as pl
import pytest

from rankd.clock import DAY
from rankd_training.demo.simulator import NewsSite
from rankd_training.jobs.compare import compare
from rankd_training.jobs.replay import replay
from rankd_training.jobs.train import train
from tests.sites import END, write_files

FIELD, ID = "</svg><img src=x> $a^$ 类", "<script>document.title='taken'</script>"
CONFIG = f"""
[data]
events = "events.csv"
label = "clicked"
[features.user]
user_id = "category"
[features.item]
item_id = "category"
[features.candidate]
"{FIELD}" = "number"
[models.main]
hidden = [16]
epochs = 3
[models.plain]
type = "lr"
epochs = 3
"""
JOBS = {
    "train": lambda config, page: train(config, page=page),
    "compare": lambda config, page: compare(config, page=page),
    "replay": lambda config, page: replay(config, DAY, page=page),
}


@pytest.mark.parametrize("job", JOBS)
def test_the_page_shows_its_charts_and_keeps_markup_as_text(tmp_path, job):
    NewsSite(END, users=40, articles=60).write(tmp_path, 600)
    events = pl.read_csv(tmp_path / "events.csv").with_columns(item_id=ID + pl.col("item_id"))
    events = events.with_columns((pl.col("clicked") + pl.int_range(pl.len()) * 7 % 11 / 5).alias(FIELD))
    JOBS[job](write_files(tmp_path, CONFIG, events=events.write_csv()), page := tmp_path / "report.html")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    command = ["chromium", "--headless", "--no-sandbox", "--no-first-run", *(f"--disable-{what}" for what in quiet)]
    command += [f"--user-data-dir={tmp_path / 'browser'}", "--dump-dom", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert re.search("<title>(.*?)</title>", shown)[1].startswith(f"rankd {job}")
    assert not re.search(r'<script|<img|(src|href)="[^#]', shown)
    assert escape(ID, quote=False) in shown
    assert shown.count("<svg") == {"train": 6, "compare": 7, "replay": 4}[job]
    assert re.search(r">((candidate|user|item)\.[^<]*)</text>", shown)[1] == escape(f"candidate.{FIELD}")
