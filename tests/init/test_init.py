"""`rankd init` and `rankd check`, on logs in the shapes that they come in."""

import json
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankd import RankdError, Ranker
from rankd_training import train_frames
from rankd_training.config import Config
from rankd_training.demo.simulator import NewsSite
from rankd_training.jobs.check import check
from rankd_training.jobs.init import init
from tests.processes import rankd
from tests.sites import END, samples_of, write_files, write_site

START = 1_700_000_000 // 3600 * 3600


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def proposed(tmp_path, events="events.csv", clicks_only=False, **options):
    files = {"events": events} | {key: options.pop(key) for key in ("items", "users") if key in options}
    result = init(tmp_path / "rankd.toml", files, options, clicks_only=clicks_only, force=True)
    return result, samples_of(Config(tmp_path / "rankd.toml"))[2]


def rows_of(samples):
    rows = samples.rows.with_columns(item=samples.item_ids.gather(samples.rows["item"]))
    return sorted(rows.select(pl.col("time") // 1000, "item", "label").rows())


def log():
    """Forty requests of three items, an hour apart."""
    request = np.arange(120) // 3
    item = (request + np.arange(120) % 3) % 7
    frame = {"request_id": request, "user_id": request % 5, "item_id": item, "timestamp": START + request * 3600}
    return pl.DataFrame(frame).with_columns(clicked=pl.Series((item + request) % 4 == 0).cast(pl.Int8))


EXPECTED = sorted(log().select("timestamp", pl.col("item_id").cast(pl.String), "clicked").rows())
MOMENT = pl.from_epoch("timestamp")


def requests():
    ids = {"ids_shown": "item_id", "ids_clicked": pl.col("item_id").filter(clicked=1)}
    return log().group_by("request_id", "user_id", "timestamp", maintain_order=True).agg(**ids)


def as_lists(folder):
    requests().write_parquet(folder / "log.parquet")
    return "log.parquet"


def as_lists_in_text(folder):
    lists = pl.col("ids_shown", "ids_clicked").cast(pl.List(pl.String)).list.join(" ")
    requests().with_columns(lists).drop("request_id").write_csv(folder / "log.csv")
    return "log.csv"


def as_mind(folder):
    shown = pl.concat_str("item_id", "clicked", separator="-").str.join(" ")
    frame = log().group_by("request_id", "user_id", MOMENT.dt.strftime("%m/%d/%Y %I:%M:%S %p"))
    frame.agg(history=pl.lit("1 2"), shown=shown).write_csv(
        folder / "behaviors.tsv", separator="\t", include_header=False
    )
    return "behaviors.tsv"


def as_event_types(folder):
    clicks = log().filter(clicked=1).with_columns(pl.col("timestamp") + 600, Action=pl.lit("Item_Click"))
    pl.concat([clicks, log().with_columns(Action=pl.lit("view"))]).drop("clicked", "request_id").write_csv(
        folder / "log.csv"
    )
    return "log.csv"


def as_ratings_with_colons(folder):
    lines = (f"{user}::{item}::{3 + clicked}::{time}\n" for _, user, item, time, clicked in log().rows())
    (folder / "ratings.dat").write_text("".join(lines) + f"1::1::5::{START}\n")
    return "ratings.dat"


def as_hourly_files(folder):
    (folder / "hours").mkdir()
    for k, part in enumerate(log().with_columns(pl.col("timestamp") * 1000).partition_by("user_id")):
        part.reverse().write_csv(folder / f"hours/{9 - k}.csv")
    (folder / "hours/0.csv").touch()
    (folder / "hours/1.parquet").touch()
    log().clear().write_csv(folder / "hours/2.csv")
    return "hours"


def as_zoned_times(folder):
    zoned = MOMENT.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Kolkata").dt.strftime("%+")
    log().with_columns(zoned).rename({"user_id": "userId", "item_id": "Product ID"}).write_ndjson(folder / "log.jsonl")
    return "log.jsonl"


def with_misleading_columns(folder):
    odd = {
        "type": pl.lit("play"),
        "impression_source": pl.lit("home feed"),
        "time": pl.lit("morning"),
        "created_at": None,
    }
    odd |= {
        "wait": pl.duration(seconds="item_id"),
        "event_type": pl.col("clicked").replace_strict({0: "impression", 1: "click"}),
    }
    log().with_columns(**odd).rename({"timestamp": "event_ts"}).write_parquet(folder / "train.parquet")
    log().drop("clicked").write_parquet(folder / "test.parquet")
    return "train.parquet"


def as_avazu_hours(folder):
    log().with_columns(hour=MOMENT.dt.strftime("%y%m%d%H")).drop("timestamp").write_csv(folder / "log.csv")
    return "log.csv"


@pytest.mark.parametrize(
    "write",
    [
        as_lists,
        as_lists_in_text,
        as_mind,
        as_event_types,
        as_ratings_with_colons,
        as_hourly_files,
        as_zoned_times,
        as_avazu_hours,
        with_misleading_columns,
    ],
)
def test_a_log_of_any_shape_gives_the_same_rows_with_no_option(tmp_path, write):
    extra = [(START, "1", 1)] * (write is as_ratings_with_colons)
    assert rows_of(proposed(tmp_path, write(tmp_path))[1]) == sorted(EXPECTED + extra)


def test_a_click_with_its_own_time_is_unknown_until_then(tmp_path):
    text = (
        '[data]\nevents = "events.csv"\nevent_type = "type"\nimpression = "seen"\n[features.item]\nitem_id = "category"'
    )
    events = [(0, "a", "seen"), (300, "b", "seen"), (600, "a", "click"), (900, "c", "seen"), (9000, "c", "click")]
    lines = "".join(f"u,{START + time},{item},{kind}\n" for time, item, kind in events)
    _, _, samples = samples_of(write_files(tmp_path, text, events="user_id,timestamp,item_id,type\n" + lines))
    assert samples.labels.tolist() == [1, 0, 0]
    assert samples.histories.lengths(np.arange(3)).tolist() == [0, 0, 1]


def test_typed_events_may_be_early_carry_values_or_label_nothing(tmp_path):
    text = (
        '[data]\nevents = "events.csv"\nevent_type = "type"\nimpression = "seen"\n[labels.spent]\ntype = "regression"\n'
    )
    events = [
        (0, "z", "click", ""),
        (9, "a", "click", ""),
        (10, "a", "seen", ""),
        (20, "a", "spent", 80),
        (30, "a", "spent", 5),
    ]
    lines = "".join(f"u,{START + time},{item},{kind},{value}\n" for time, item, kind, value in events)
    config = write_files(
        tmp_path,
        text + '[features.item]\nitem_id = "category"',
        events="user_id,timestamp,item_id,type,value\n" + lines,
    )
    read, _, samples = samples_of(config)
    items, _, mask = samples.histories.recent(np.arange(1), 5)
    assert (samples.targets.tolist(), samples.item_ids.gather(items[mask]).to_list()) == ([[1, 85]], ["z"])
    assert any(warning.startswith('1 events of "click" label no row') for warning in read.warnings())


def test_it_finds_sides_and_types_and_says_why_it_leaves_a_column_out(tmp_path):
    write_site(tmp_path, requests=400)
    random, events = np.random.default_rng(0), pl.read_csv("events.csv")
    noise = pl.Series(random.random(len(events)))
    after = {
        "x1": (pl.col("clicked") * (noise < 0.5) + (noise > 0.998)) * noise,
        "x2": pl.col("clicked") + noise,
        "pscore": noise,
    }
    events.with_columns(**after, watch_time=noise).with_row_index("n").write_csv("events.csv")
    users = pl.read_csv("users.csv").rename({"user_id": "id"})
    users.with_columns(year=pl.Series([*range(1900, 1979), "V"], strict=False)).write_csv("users.csv")
    pl.read_csv("items.csv").with_columns(user_id=1, total_clicks=pl.int_range(200) % 9).write_csv("items.csv")
    result, _ = proposed(tmp_path, items="items.csv", users="users.csv")
    assert {f"{f['side']}.{f['name']}": f["type"] for f in result["features"]} == {
        **{"user.user_id": "category", "user.age": "number", "user.year": "category"},
        **{"context.device": "category", "context.query": "text", "candidate.retrieval": "number"},
        **{"item.item_id": "category", "item.section": "category", "item.topics": "tags", "item.title": "text"},
        **{"item.published": "time", "item.picture": "vector", "item.words": "number"},
    }
    reasons = {
        "n": "numbers the rows",
        "x1": "only after the click",
        "user_id": "use its name",
        "total_clicks": "whole log",
        "x2": "label away",
        "pscore": "propensity",
        "watch_time": "name",
    }
    assert {name: reasons[name] in why for name, why in result["left_out"].items()} == dict.fromkeys(reasons, True)
    assert (result["data"]["position"], result["data"]["users_id"]) == ("position", "id")
    assert 'users.csv, line 81: year is "V"' in result["text"]


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ("item_id,a,b\n" + "x,0,1\ny,1,0\n" * 9, "It may be a, b. Name it with --label"),
        ("item_id,label\nx,2\ny,7\n", "give --threshold"),
        ("item_id,clicked,date\nx,0,01/02/2024\ny,1,03/02/2024\n", "day/month or month/day"),
        ("item_id,clicked,hour\nx,0,20110112\ny,1,20110113\n", "YYYYMMDD or YYMMDDHH"),
        ("user_id,clicked\n", "has no rows"),
        ("item_id,engaged\nx,t\ny,f\n", "It may be engaged"),
        ("item_id,click_time\nx,17\ny,\n", "It may be click_time"),
        ("item_id,action\nx,saw\ny,took\n", "--event-type"),
        ("item_id,clicked,date,time\nx,0,2024-01-02,10:00\ny,1,2024-01-02,11:00\n", "Join them"),
        ("item_id,clicked,a,b\nx,0,2024-01-02,2024-01-02\ny,1,2024-01-03,2024-01-02\n", "a or b; name it"),
    ],
)
def test_what_the_file_cannot_tell_is_asked_and_nothing_is_written(tmp_path, events, message):
    (tmp_path / "events.csv").write_text(events)
    with pytest.raises(RankdError, match=message):
        proposed(tmp_path)
    assert not (tmp_path / "rankd.toml").exists()


@settings(max_examples=25)
@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('"\\\n#=]'), max_size=8))
def test_any_column_name_stays_a_name_in_the_config(tmp_path, name):
    log().with_columns((pl.col("item_id") % 3).alias(name := f"q{name}q")).write_parquet(tmp_path / "log.parquet")
    proposed(tmp_path, "log.parquet")
    assert [field.name for field in Config(tmp_path / "rankd.toml").fields] == ["user_id", "item_id", name]


def test_a_table_without_header_or_ids_trains_from_the_commands_and_is_not_overwritten(tmp_path):
    x = np.random.default_rng(0).geometric(0.05, 2000)
    lines = (f"{int(n > 10 + k % 9)}\t{n if k % 5 else ''}\t{k % 7:x}ab9\n" for k, n in enumerate(x))
    (tmp_path / "day_0.txt").write_text("".join(lines))
    assert 'c2 = "number"\nc3 = "category"' in rankd("init", "day_0.txt", cwd=tmp_path).stdout
    assert "--force" in rankd("init", "day_0.txt", cwd=tmp_path, check=False).stderr
    (config := tmp_path / "rankd.toml").write_text(config.read_text() + "epochs = 2\nhidden = [16]")
    assert json.loads(rankd("train", "--json", cwd=tmp_path).stdout)["test"]["all"]["auc"] > 0.9


def test_clicks_alone_need_no_label_and_another_encoding_its_name(tmp_path):
    log().filter(clicked=1).drop("clicked").write_csv("events.csv")
    (tmp_path / "items.dat").write_bytes("".join(f"{k}::Léon {k % 2}\n" for k in range(7)).encode("latin-1"))
    with pytest.raises(RankdError, match=r"data\.encoding"):
        proposed(tmp_path, items="items.dat")
    result, samples = proposed(tmp_path, items="items.dat", encoding="latin-1")
    assert (result["data"]["columns"], samples.column("drawn").any()) == ({"items": ["item_id", "c2"]}, True)


def test_check_counts_what_is_missing_unknown_unjoined_and_suspect(tmp_path):
    k = np.arange(2400)
    clicked = (k % 4 == 0) & (k < 2200)
    events = {
        "item_id": np.where(k < 2160, k % 9, 99),
        "timestamp": START + k,
        "clicked": clicked,
        "spent": clicked * (k % 8),
    }
    text = '[data]\nevents = "events.csv"\nitems = "items.csv"\nlabel = "clicked"\n'
    text += '[features.item]\nitem_id = "category"\nkind = "category"\n[features.candidate]\nspent = "number"'
    items = "item_id,kind\n" + "".join(f"{n},x\n" for n in range(9))
    result = check(write_files(tmp_path, text, events=pl.DataFrame(events).write_csv(), items=items))
    assert [(f["missing"], f["unknown"]) for f in result["fields"]] == [(0, 0.5), (0.1, 0), (0, None)]
    assert (result["rows_without"], list(result["leaks"])) == ({"item": 240}, ["spent"])
    assert [stretch["label_rate"] for stretch in result["over_time"]] == [0.25] * 11 + [0]
    assert "label rate is 0.0000" in rankd("check", cwd=tmp_path).stdout


def test_frames_of_pandas_train_a_model_that_ranks(tmp_path):
    NewsSite(END, users=40, articles=60).write(tmp_path / "site", 200)
    events = pd.read_csv("site/events.csv", parse_dates=["timestamp"]).rename(columns={"clicked": "won"})
    items = pd.read_csv("site/items.csv", index_col="item_id").assign(size=[None, 2.5, 3.5] * 20)
    train_frames(events, items=items, label="won", folder="shop")
    with Ranker("shop/models_store", "shop/.rankd/store.sqlite") as ranker:
        (item,) = ranker.rank(["a1"], explain=True, timestamp=datetime.fromtimestamp(END / 1000, UTC)).items
    assert (item.explain.features["size"].value, item.explain.features["item_id"].status) == (2.5, "known")
    with pytest.raises(RankdError, match="edit or remove"):
        train_frames(pl.read_csv("site/events.csv"), label="clicked", folder="shop")


def test_the_question_about_the_label_is_a_whole_sentence(tmp_path):
    (events := tmp_path / "events.csv").write_text("item_id,bought\na,1\nb,0\n")
    with pytest.raises(RankdError, match=r"It may be bought\. .* give --clicks-only\.$"):
        init(tmp_path / "rankd.toml", {"events": str(events)}, {})
