"""LoRA: adapters on Megatron's linear layers, and their tensors under PEFT's names."""
