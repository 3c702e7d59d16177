"""The Triton kernels that --fast-engine puts into SGLang, each beside its plain version.

`sampling.py` draws tokens, and `decode.py` is the attention of a decode step. `projections.py` and
`rotary.py` are the rest of a dense layer, and `fp8_projections.py` takes FP8 weights. In each file,
read the plain version first.
"""
