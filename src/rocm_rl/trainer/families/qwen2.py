"""Qwen2: Llama with a bias on the QKV projection, which the model's shape already says."""

from rocm_rl.trainer.families.llama import Family

__all__ = ["Family"]
