import json
import os
import re
import subprocess
import sys

import polars as pl
import pytest

from rankd import Ranker
from rankd.store.records import RecordWrite
from rankd_training.jobs.load import load
from tests.bundles.damage import republish
from tests.loops import on
from tests.processes import environment, eventually, free_port, rankd, running
from tests.sites import END, write_files, write_site


def test_train_load_and_score_agree_with_the_ranker(tmp_path):
    write_site(tmp_path, requests=300)
    result = json.loads(rankd("train", "--json", "--predictions", "test.csv", cwd=tmp_path).stdout)
    predictions, events = pl.read_csv(tmp_path / "test.csv"), pl.read_csv(tmp_path / "events.csv")
    assert predictions.drop("score").fill_null("").equals(events[-300:])
    assert result["test"]["all"]["calibration"] == pytest.approx(
        predictions["score"].sum() / predictions["clicked"].sum()
    )
    assert result["loaded"]["new_clicks"] == events["clicked"].sum()
    assert json.loads(rankd("load", "--json", cwd=tmp_path).stdout)["new_clicks"] == 0

    request = {"user_id": "u3", "timestamp": END + 10**7}
    context, items = {"device": "phone", "query": "derby"}, ["a190", "a3", "unseen"]
    pl.DataFrame({"item_id": items, "retrieval": None, **request, **context}).write_parquet(tmp_path / "rows.parquet")
    rankd("score", "rows.parquet", "--output", "scores.jsonl", cwd=tmp_path, precision="float32")
    with Ranker(tmp_path / "models_store", tmp_path / ".rankd/store.sqlite", precision="float32") as ranker:
        served = {item.id: item.score for item in ranker.rank(items, context=context, **request).items}
    assert dict(pl.read_ndjson(tmp_path / "scores.jsonl").select("item_id", "score").rows()) == pytest.approx(
        served, abs=1e-5
    )

    before = {path: path.read_bytes() for path in tmp_path.glob("models_store/**/*.*") if path.is_file()}
    with (tmp_path / "events.csv").open("a") as file:
        file.write("r1,2023-11-14T00:00:00Z,u1,a1,0,phone,maybe,,0\n")
    for command in ("train", "load"):
        failed = rankd(command, cwd=tmp_path, check=False)
        assert failed.returncode == 1
        assert 'events.csv, line 3002: clicked is "maybe"' in failed.stderr
    assert before == {path: path.read_bytes() for path in tmp_path.glob("models_store/**/*.*") if path.is_file()}


LOAD = '[data]\nitems = "items.csv"\nusers = "users.csv"\n[features.user]\nage = "number"'


def test_a_repeated_load_undoes_no_later_write_and_a_failed_one_writes_nothing(tmp_path, new_store):
    config = write_files(tmp_path, LOAD, items="item_id,zip\na,007\nb,008\n", users="user_id,age\nu,30\n")
    os.utime(tmp_path / "items.csv", (1, 1))
    load(config, location := new_store())
    on(location, lambda store: store.write("item", [RecordWrite("a", {"zip": "new"}, 5000)]))
    assert load(config, location)["superseded"] == 1
    write_files(tmp_path, LOAD, items="item_id,zip\na,1\nb,2\n", users="user_id,age\nu,V\n")
    with pytest.raises(Exception, match=r'users\.csv, line 2: age is "V"'):
        load(config, location)
    assert on(location, lambda store: store.items(["a", "b"])) == [{"zip": "new"}, {"zip": "008"}]


def test_load_takes_features_that_only_the_events_hold(tmp_path, new_store):
    text = '[data]\nevents = "events.csv"\n[features.item]\nbadge = "category"\nprice = "number"'
    events = "item_id,timestamp,badge,price\na,3,NULL,7\na,1,old,5\na,2,hot,6\n"
    load(write_files(tmp_path, text, events=events), location := new_store())
    assert on(location, lambda store: store.items(["a"])) == [{"badge": "hot", "price": 7}]


def test_models_are_listed_pinned_and_pruned(models, tmp_path):
    def listed():
        return {
            row["version"]: row["live"] for row in json.loads(rankd("models", "list", "--json", cwd=tmp_path).stdout)
        }

    (first,), second, third = listed(), republish(models), republish(models)
    rankd("models", "pin", first, cwd=tmp_path)
    assert listed() == {first: True, second: False, third: False}
    assert json.loads(rankd("models", "show", "main", "--json", cwd=tmp_path).stdout)["version"] == first
    rankd("models", "prune", "--keep", 1, cwd=tmp_path)
    rankd("models", "unpin", cwd=tmp_path)
    assert listed() == {first: False, third: True}
    assert 'no version "v9"' in rankd("models", "pin", "v9", cwd=tmp_path, check=False).stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"store": "postgres://db"}, "expected a redis:// URL"),
        ({"store": "redis://127.0.0.1?colour=red"}, "not a valid Redis URL"),
        ({"max_candidates": "many"}, "RANKD_MAX_CANDIDATES is 'many'"),
    ],
)
def test_a_bad_setting_stops_the_service_with_its_name(tmp_path, settings, message):
    assert message in rankd("serve", "--port", free_port(), cwd=tmp_path, check=False, **settings).stderr


def test_serving_imports_no_training_and_help_imports_no_runtime():
    check = "import sys, {0}; sys.exit(' '.join(set({1}) & set(sys.modules)) or None)"
    for module, unwanted in {
        "rankd.api.app": ["torch", "polars", "onnx"],
        "rankd.cli.main": ["torch", "onnxruntime"],
        "rankd_training.jobs.load, rankd_training.jobs.score": ["torch"],
    }.items():
        assert subprocess.run([sys.executable, "-c", check.format(module, unwanted)]).returncode == 0


def test_the_demo_prints_a_curl_command_that_works_and_runs_the_whole_loop(tmp_path):
    port, output = free_port(), tmp_path / "output"

    def lines(start):
        return [line for line in output.read_text().splitlines() if line.startswith(start)]

    def lead(line):
        ranked, random = map(float, re.findall(r"([0-9.]+)%", line))
        return ranked - random

    command = [sys.executable, "-m", "rankd", "demo", "--port", port]
    with output.open("w") as file, running(command, port, cwd=tmp_path, env=environment(), stdout=file):
        (curl,) = eventually(lambda: lines("curl"))
        first = json.loads(subprocess.check_output(curl, shell=True))
        eventually(lambda: json.loads(subprocess.check_output(curl, shell=True))["version"] != first["version"], 120)
        eventually(lambda: len(lines("site:")) > 2 and lead(lines("site:")[-1]) > 2, 240)
    assert (first["degraded"], first["missing"], len(first["items"])) == ([], [], 5)
