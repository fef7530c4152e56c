"""The layer that the language and vision models share. `equations.py` is its definition; start there.

Shapes: B rows, T tokens, d width, H heads, N neurons a head, n = H·N, L layers, V the vocabulary, and
K the width of a key (N, or 2N under PoPE).
"""
