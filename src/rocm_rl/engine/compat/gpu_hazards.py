"""Keep SGLang 0.5.17 from reading GPU memory that is being written, or that is uninitialised.

None of these three faults raises an error of its own, and 1.0.1 has fixed them all.
"""

import importlib.metadata
from typing import Any

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.rocm.sglang_versions import is_release

VERSION = "0.5.17"
SCHEDULER_MODULE = "sglang.srt.managers.scheduler"
UPDATER_MODULE = "sglang.srt.managers.scheduler_components.weight_updater"
CAPTURER_MODULE = "sglang.srt.state_capturer.base"


def _finish_forward_pass_on_pause(module: Any) -> None:
    """Wait for the step that the overlap scheduler has launched.

    It runs on a stream of its own, so a weight update could overwrite the weights that it reads.
    The scheduler handles requests in order, so an update that follows the pause waits too.
    """
    original = module.Scheduler.pause_generation

    def pause_generation(self: Any, recv_req: Any) -> None:
        original(self, recv_req)
        self.device_module.synchronize()

    module.Scheduler.pause_generation = pause_generation


def _zero_padding_row_on_resume(module: Any) -> None:
    """Zero the row of KV slots that a graph's padding reads.

    The table is offloaded with the KV pool, and comes back uninitialised. A request writes its own
    row, but nothing writes this one. A draft model shares the target's table.
    """
    import torch

    updater = module.SchedulerWeightUpdaterManager
    original = updater.resume_memory_occupation

    def resume_memory_occupation(self: Any, recv_req: Any) -> Any:
        reply = original(self, recv_req)
        tags = recv_req.tags or module.GPU_MEMORY_ALL_TYPES
        if module.GPU_MEMORY_TYPE_KV_CACHE in tags:
            with torch.inference_mode():
                self.tp_worker.model_runner.req_to_token_pool.req_to_token[0].zero_()
        return reply

    updater.resume_memory_occupation = resume_memory_occupation


def _clone_routed_experts(module: Any) -> None:
    """Clone a step's routed experts and their KV slots, before the next step reuses the buffers.

    On NVIDIA, the overlap scheduler copies them to the host while that step runs.
    """
    original = module.BaseTopkCapturer.on_forward_end

    def on_forward_end(*args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if output is not None:  # without overlap, they are on the host already
            output.map_device_tensors(lambda tensor: tensor.clone())
        return output

    module.BaseTopkCapturer.on_forward_end = on_forward_end


def install() -> None:
    if not is_release(importlib.metadata.version("sglang"), VERSION):
        return
    import_hooks.after_import(SCHEDULER_MODULE, _finish_forward_pass_on_pause)
    import_hooks.after_import(UPDATER_MODULE, _zero_padding_row_on_resume)
    import_hooks.after_import(CAPTURER_MODULE, _clone_routed_experts)
