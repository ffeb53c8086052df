"""Layers that models share.

Shape letters: B requests, N candidates of a request, U user and context fields, I item fields, F = U + I,
D embedding width, T history length, H history fields. The user side is [B, 1, …] and the item side [B, N, …].
"""
