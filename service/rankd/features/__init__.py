"""From raw values to the arrays that a network reads. Training and serving share all of it."""
