"""Triton kernels that --fused-engine-kernels puts into SGLang, each beside its plain version."""
