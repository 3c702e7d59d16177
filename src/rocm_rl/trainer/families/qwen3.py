"""Qwen3: Llama with norms on queries and keys, which the model's shape already says."""

from rocm_rl.trainer.families.llama import Family

__all__ = ["Family"]
