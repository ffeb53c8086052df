"""From a request to a ranked list: fetch, encode, score, sort."""
