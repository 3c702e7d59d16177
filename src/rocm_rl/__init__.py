"""RL post-training on AMD Instinct GPUs. Only the names in `__all__` are public; the rest is internal."""

__version__ = "0.1.0"
__all__ = ["__version__"]
