"""One file an algorithm: its advantages and its loss. No Ray, Megatron or SGLang."""
