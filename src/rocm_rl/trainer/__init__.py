"""The trainer: a model's forward pass, backward pass and checkpoint, on Megatron-Core or FSDP2.

Start with `protocol.py`, which lists all that a training backend must do. The driver holds a
`TrainerGroup` (`group.py`), which calls a `TrainerWorker` (`worker.py`) on each rank, which calls
the backend. `trainer.py` is the Megatron backend. It holds one `ModelRole` (`model_role.py`) for
the actor, and one each for the reference model and the teacher if the job has them. A pass goes
through `forward_backward.py` and ends in `last_stage.py`, which computes scores or the loss.
PPO's critic is `critic.py`, with its model in `critic_role.py` and its loss in `critic_stage.py`.

    fsdp/           the second backend, which runs any of transformers' own models
    model/          a rank's part of the model: Megatron's config, our layers, the chunked head
    blocks/         the kinds of layer that `family.py` builds a model from
    kernels/        Triton kernels, each with a plain torch version
    lora/           adapters on Megatron's linear layers
    optimizer/      our Adam inside Megatron's distributed optimizer
    weights/        Hugging Face tensors to Megatron's shards, and back
    weight_update/  the ranks' side of a weight update
    checkpoint/     saving, loading and exporting
    trials/         the kernel trials that run on a trainer's GPU
    compat/         in-memory patches to Megatron and flash-linear-attention
"""
