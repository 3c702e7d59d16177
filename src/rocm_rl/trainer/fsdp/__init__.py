"""The FSDP backend: transformers' own model under torch's FSDP2, with no code for any family.

Start with `trainer.py`, which implements `protocol.Trainer`. Each of its models is a `ShardedModel`
(`model.py`). Where the Megatron backend knows a family, this one finds out what a model allows in
`trials.py`, as it starts.

    attention.py   our attention over packed sequences, in the place of the model's
    head.py        log-probs from hidden states, without a batch's logits
    images.py      a micro-batch's images, as the model's keyword arguments
    weights.py     from a Hugging Face folder into the shards, and back into buckets
    optimizer.py   our Adam on the shards
    lora.py        PEFT's adapters, and their merging for the engines
    critic.py      PPO's critic
    export.py      a checkpoint's tensors, for `rocm-rl export`
    checkpoint.py  saving and loading, in torch's distributed format
    inspector.py   what the self-test and `rocm-rl parity` ask
"""
