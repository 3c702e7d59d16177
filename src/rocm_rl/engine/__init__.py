"""Rollout engines: SGLang, and a transformers reference."""
