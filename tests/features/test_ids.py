import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from rankd.features.ids import (
    MISSING_ID,
    canonical,
    feature_id,
    feature_ids,
    first_occurrences,
    record_key,
    record_keys,
)


@pytest.mark.parametrize(
    ("namespace", "value", "expected"),
    [
        ("item_id", 42, 16122567831691519955),
        ("item_id", "007", 13969897514747430545),
        ("user_id", 42, 10285400498243789863),
        ("subscriber", True, 10579198845109665008),
        ("title", "足球", 16712729071903427454),
        ("id", 10000169349117863715, 11880107815446193774),
    ],
)
def test_feature_ids_never_change(namespace, value, expected):
    assert feature_id(namespace, value) == expected


def test_a_feature_id_is_xxh3_of_namespace_separator_and_text():
    assert feature_id("城市", "北京") == xxhash.xxh3_64("城市".encode() + b"\x1f" + "北京".encode(), seed=0).intdigest()


@pytest.mark.parametrize(
    "spellings",
    [
        (42, "42", 42.0, "42.0", "42.00", " 42 "),
        (True, "true", "TRUE", "True"),
        (False, "FALSE"),
        (0, -0.0, "-0.0"),
        (1.5, "1.5"),
    ],
)
def test_spellings_of_one_value_share_an_id(spellings):
    assert len({feature_id("f", value) for value in spellings}) == 1


@pytest.mark.parametrize("pair", [("007", 7), ("a", "A"), (True, 1), ("1.10", "1.1"), (10**19 + 1, 10**19 + 2)])
def test_different_values_stay_apart(pair):
    assert feature_id("f", pair[0]) != feature_id("f", pair[1])


@pytest.mark.parametrize("value", [None, float("nan"), "", "  ", "NaN", "null"])
def test_null_nan_and_empty_are_missing(value):
    assert feature_id("f", value) == MISSING_ID


@pytest.mark.parametrize("value", [1e19, float("inf"), [1], {"a": 1}])
def test_what_cannot_be_one_exact_value_is_refused(value):
    with pytest.raises(ValueError, match=r"lost digits|one value"):
        canonical(value)


@given(st.integers(-(10**30), 10**30))
def test_long_integers_keep_every_digit(number):
    assert canonical(number) == canonical(f"{number}.0") == str(number)


@given(st.text() | st.floats(-1e15, 1e15) | st.booleans())
def test_a_canonical_spelling_is_its_own(value):
    assert canonical(canonical(value)) == canonical(value)


TEXTS = st.sampled_from(["a", " a\t", "tRuE", "FALSE", "nan", "", "7.0", "1.5e+11", "a\0", "b" * 257]) | st.text("ab. ")


@given(st.lists(TEXTS, max_size=3) | st.lists(TEXTS | st.integers() | st.none() | st.booleans(), max_size=3))
def test_many_values_at_once_get_what_each_gets_alone(values):
    def alone(read):
        try:
            return list(map(read, values))
        except ValueError:
            return None

    keys, texts = alone(record_key), alone(canonical)
    assert record_keys(values) == (None if keys is None or None in keys else keys)
    if texts is not None:
        expected = [xxhash.xxh3_64_intdigest(f"f\x1f{text}".encode()) if text else MISSING_ID for text in texts]
        assert feature_ids("fff", values) == expected


@given(st.lists(st.sampled_from("abcde")))
def test_deduplication_keeps_the_first_of_each_key_in_order(keys):
    assert first_occurrences(keys) == [k for k, key in enumerate(keys) if key not in keys[:k]]
