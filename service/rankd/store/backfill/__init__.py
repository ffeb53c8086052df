"""Backfilling a store, from data files (`rankd load`) or from the journal's files (`rankd restore`).

The store may be taking live writes at the same time, and a backfill may be killed and repeated. These modules make it
idempotent: it counts no event twice, overwrites no newer value and undoes no deletion.
"""
