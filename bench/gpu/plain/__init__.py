"""Each step as one would write it in CuPy's array operations, with no kernel of one's own.

`xp` is CuPy, and `X` a cupyx CSR matrix. Nothing is validated, and rare cases are not handled.
"""
