"""The algorithm and the loop, free of Ray, Megatron and SGLang."""
