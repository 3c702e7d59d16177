"""Triton kernels that --fast-engine puts into SGLang, each beside its plain version."""
