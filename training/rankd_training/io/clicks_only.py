"""A guard for events whose config names no label.

Every row of such a log counts as a click. That would train a useless model if the user only forgot to name the label.
"""

import re

import polars as pl

from rankd_training.config import Config
from rankd_training.io.columns import trimmed, uniques
from rankd_training.io.files import Table
from rankd_training.io.names import snake_case

_LABEL_NAME = re.compile(r"(is_|has_|was_)?(click(ed)?|clk|label|liked|target|y|rating|stars)")
_GRADE_NAME = re.compile(r"(^|_)(rating|stars|score|grade|rate|overall|label|target|relevance|feedback|clicks?)(_|$)")
_FLAG = r"^(-?[01]([.,]0+)?|t(rue)?|f(alse)?|y(es)?|no?)$"
_CLICK = "click"
_NO_CLICK = "impression|shown|view|skip|ignor|no.?click|not.?click"
_SAMPLE_ROWS = 10_000
_MAX_GRADES = 101  # a rating from 0 to 100 has this many values


def check_clicks_only(config: Config, table: Table) -> None:
    """Raise an error that asks the user to choose, if the config names no label and a column looks like one."""
    data = config.data
    if data.label or data.clicks_only or data.event_type:
        return
    roles = {data.user_id, data.item_id, data.timestamp, data.request_id, data.position, data.weight}
    roles |= set(config.event_columns().values())
    features = {field.name for field in config.fields}
    suspects = [c.name for c in table.frame if c.name not in roles and _looks_like_a_label(c, c.name in features)]
    if suspects:
        suspects.sort(key=lambda name: not _LABEL_NAME.fullmatch(snake_case(name)))
        raise config.error(
            f"data.label is not set, and in {table.sources[0].path} this looks like a label: {', '.join(suspects[:8])}."
            f' Set label = "{suspects[0]}" under [data]; or if every row is a click, set clicks_only = true.'
        )


def _looks_like_a_label(column: pl.Series, is_feature: bool) -> bool:
    """Judge a column by its name and its values.

    The config already explains a feature's values, so a feature is suspect only if it has a label's exact name.
    """
    name = snake_case(column.name)
    has_label_name = bool(_LABEL_NAME.fullmatch(name))
    if column.dtype.is_nested() or (is_feature and not has_label_name):
        return False
    if column.head(_SAMPLE_ROWS).n_unique() > _MAX_GRADES and not has_label_name:
        return False
    values = trimmed(uniques(column)).str.to_lowercase().unique()
    given = values.drop_nulls()
    if len(values) < 2:  # a blank counts, since some logs leave the label empty for "no"
        return False
    if given.str.contains(_FLAG).all() or (given.str.contains(_CLICK).any() and given.str.contains(_NO_CLICK).any()):
        return True
    numeric = not given.str.replace(",", ".").cast(pl.Float64, strict=False).has_nulls()
    return has_label_name or bool(numeric and _GRADE_NAME.search(name))
