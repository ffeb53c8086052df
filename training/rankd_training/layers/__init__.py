"""This package holds the layers that the models share.

A request is one user and many candidates, and tensors keep that shape: the user side is [B, 1, …] and the item side is
[B, N, …]. Whatever depends on the user side alone is therefore computed once a request.

Docstrings here and in `models` give shapes in these letters, with `·` for an axis whose size does not matter:

    B  requests                     D  embedding width
    N  candidates of a request      T  history length
    U  user and context fields      J  fields of a history entry
    I  item fields                  W  J·D, the width of a history entry
    F  U + I                        P  pairs of fields
    H  heads, one for each label

The attribute names of parameters, buffers and submodules are keys in checkpoints. Renaming one breaks those.
"""
