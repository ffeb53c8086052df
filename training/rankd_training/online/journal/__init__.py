"""The journal's files, which hold everything that was written to the store or served from it.

- `drain` moves entries from the store's streams to the files, and `clock_repair` mends their times on the way.
- `files` is the folder itself: the Parquet files, the snapshots and `state.json`.
- `compaction` reduces old entries to snapshots of what the store held.
- `reader` reads one period for training. `join` attributes its clicks to its impressions, `clicks_only` covers a
  backend that reports no impressions, and `source` gives the features for the point-in-time join.
- `deletions` remembers deleted users and items, and purges the users from the files.
- `recovery` sets aside what an emptied store has lost, for `rankd restore`.
- `click_rates` measures each model's click rate in an A/B test.
"""
