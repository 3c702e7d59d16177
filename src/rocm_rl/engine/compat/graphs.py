"""Where SGLang 0.5.17 or 1.0.1 is in the capture of its decode graphs.

It runs each batch size twice before it captures it, starting with the largest.
"""

import torch
from torch import Tensor


def is_preparing_graphs() -> bool:
    """Say whether this forward pass is captured, or warms up for one that is."""
    from sglang.srt.model_executor.runner_utils.capture_mode import get_is_capture_mode

    return bool(get_is_capture_mode())


def is_capturing_graph(tensor: Tensor) -> bool:
    """Say whether a graph is being captured, during which no trial can run."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
