"""The parts of a layer on Megatron-Core. Each has its module spec, its config fields, and its tensors' rules."""
