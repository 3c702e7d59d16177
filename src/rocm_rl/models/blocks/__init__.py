"""Block specs: all that is known about each kind of layer, without torch.

A decoder layer has one attention block (`attention.py`, `latent.py` or `delta_net.py`) and one MLP
block (`mlp.py` or `moe.py`). `mtp.py` is what a multi-token-prediction layer adds to those. A spec
gives the block's published tensors, parameter count, memory, FLOPs, LoRA targets and miniature
sizes. The file of the same name in `trainer/blocks/` builds it on Megatron-Core.

Start with `base.py`, which lists what a block must answer. `ModelBlocks(shape)`, in `layers.py`, is
the one place that picks the blocks of a model.
"""

from rocm_rl.models.blocks.layers import LayerSpec, ModelBlocks, blocks_of

__all__ = ["LayerSpec", "ModelBlocks", "blocks_of"]
