"""Typed, frozen settings, the flags that fill them, and model shapes."""
