"""Writing the file of `--predictions`: the log's own rows, with the scores that their samples got."""

from pathlib import Path

import polars as pl

from rankd_training.config import Config
from rankd_training.io.columns import Index
from rankd_training.io.event_tables import EventTable
from rankd_training.io.output import with_column, write_scores
from rankd_training.samples.dataset import Samples


def write_predictions(
    path: Path, config: Config, events: EventTable, samples: Samples, groups: Index, scores: pl.DataFrame
) -> None:
    """Write the groups' rows and their `scores` in the order of the events' file.

    Drawn negatives follow their click, each with its own item id, no other item features, and a `label` of 0.
    """
    rows = samples.rows[samples.rows_of(groups)].with_columns(scores).sort("row", maintain_order=True)
    frame = events.table.frame[rows["row"]]
    if not config.data.label:
        item_columns = {field.name for field in config.fields if field.side == "item"} & set(frame.columns)
        frame = frame.with_columns(pl.when(~rows["drawn"]).then(pl.col(name)) for name in item_columns)
        frame = frame.with_columns(samples.item_ids.gather(rows["item"]).alias(config.data.item_id))
        frame = with_column(frame, rows["label"])
    write_scores(path, events.table.with_original_names(frame), rows.select(scores.columns))
