"""The policy on Megatron-Core."""
