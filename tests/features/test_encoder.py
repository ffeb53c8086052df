import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankd.features.encoder import Encoder
from rankd.features.ids import feature_id
from rankd.features.parsing import UnreadableValue, parse, tokens
from rankd.features.schema import Field, Schema
from rankd.features.times import format_time, parse_time
from rankd.features.vocabulary import Vocabulary

UNKNOWN, MISSING, FIRST = 1, 2, 3


def field_of(kind, **options):
    return Field(name="f", side="item", type=kind, **options)


def bucket_ids(field):
    return [feature_id("f", f"item {k}") for k in range(len(field.edges) + 1)]


def inputs_for(field, values, known=(), now=0):
    ids = np.sort(np.array(known, np.uint64))
    encoder = Encoder([field], Schema(fields=(field,)), Vocabulary(ids, FIRST))
    encoded = encoder.encode([parse(field, values)], len(values))
    return {
        name: array[0].tolist()
        for name, array in encoder.inputs("item", encoded.take(np.arange(len(values))[None]), now).items()
    }


def test_known_unknown_and_missing_take_three_different_rows():
    found = inputs_for(field_of("category"), ["a", "b", None], [feature_id("f", "a")])
    assert found == {"item.rows": [[FIRST], [UNKNOWN], [MISSING]]}


def test_lists_tell_padding_from_unknown_and_missing():
    found = inputs_for(field_of("tags"), ["a|b|c", ["a", "a"], []], [feature_id("f", "a")])
    assert found == {"item.list0": [[FIRST, UNKNOWN, UNKNOWN], [FIRST, 0, 0], [MISSING, 0, 0]]}


@pytest.mark.parametrize("spelling", ["a|b", "a, b", '["a", "b"]', "['a', 'b']", "['a' 'b']", ("a", "b", None)])
def test_tags_are_the_same_however_a_list_is_written(spelling):
    assert parse(field_of("tags"), [spelling]).tolist() == [[feature_id("f", "a"), feature_id("f", "b")]]


def test_a_shared_field_uses_the_others_ids():
    query = Field(name="query", side="context", type="text", share="f")
    assert parse(query, ["Derby"]).tolist() == parse(field_of("text"), ["DERBY!"]).tolist()


def test_text_is_split_into_words_and_chinese_into_characters_and_pairs():
    assert tokens("Ｎew iPhone15足球赛, हिन्दी") == ["new", "iphone15", "足", "足球", "球", "球赛", "赛", "हिन्दी"]


def test_an_outlier_falls_in_the_last_bucket():
    field = field_of("number", edges=(1.0, 10.0))
    rows = inputs_for(field, [0.5, 1, "10", 1e300, float("nan")], bucket_ids(field))["item.rows"]
    assert len({*map(tuple, rows[:3])}) == 3
    assert rows[3:] == [rows[2], [MISSING]]


def test_a_time_is_its_age_at_the_request():
    field = field_of("time", edges=(3_600_000.0,))
    noon = parse_time("2024-05-18T12:00:00Z")
    early, late, same = (
        inputs_for(field, [format_time(published)], bucket_ids(field), now)
        for published, now in [(noon, noon + 1), (noon, noon + 7_200_000), (noon + 7_200_000, noon + 7_200_001)]
    )
    assert early == same != late


def test_a_vector_is_scaled_and_bounded():
    found = inputs_for(field_of("vector", size=2, scale=2.0), [[2, 1e300], "4, 6", None])
    assert found == {"item.rows": [[0], [0], [MISSING]], "item.dense": [[1, 100], [2, 3], [0, 0]]}


@pytest.mark.parametrize(
    ("kind", "value"),
    [("number", "V"), ("number", "inf"), ("number", [1]), ("time", "soon"), ("vector", [1]), ("tags", [[1]])],
)
def test_a_bad_value_is_refused_with_its_position(kind, value):
    with pytest.raises(UnreadableValue) as caught:
        parse(field_of(kind, size=2 * (kind == "vector")), [None, value])
    assert caught.value.index == 1


@pytest.mark.parametrize(
    "spelling",
    [
        20240518070003,
        1716015603,
        1716015603000,
        "1716015603.0",
        1716015603 * 10**9,
        "2024-05-18 07:00:03",
        "2024-05-18T09:00:03+02:00",
    ],
)
def test_spellings_of_a_moment_agree(spelling):
    assert parse_time(spelling) == 1716015603000


@given(st.sets(st.integers(1, 2**64 - 1), max_size=20), st.lists(st.integers(1, 2**64 - 1), max_size=5))
def test_the_vocabulary_agrees_with_a_dict(known, others):
    rows, asked = {id: FIRST + k for k, id in enumerate(sorted(known))}, [*known, *others]
    found = Vocabulary(np.array(sorted(known), np.uint64), FIRST).rows(np.array(asked, np.uint64), UNKNOWN)
    assert found.tolist() == [rows.get(id, UNKNOWN) for id in asked]


def test_what_would_be_a_mangled_id_is_a_fine_number_or_text():
    assert parse(field_of("number"), ["1.5e+12"]).tolist() == [[1.5e12]]
    assert parse(field_of("text"), ["1.5e+12"]).all()


def test_a_vector_of_nothing_but_gaps_is_missing():
    assert np.isnan(parse(field_of("vector", size=2), [[None, float("nan")], "nan nan"])).all()
