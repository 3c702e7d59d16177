"""SGLang 0.5.17's own pause, resume and record of routed experts, on a CPU.

Only the device is a stand-in: it finishes a step when it is synchronized, and resumes dirty memory.
"""

from types import SimpleNamespace
from unittest import mock

import torch

GARBAGE = 123456789


def steps_running_after_pause():
    from sglang.srt.managers.io_struct import PauseGenerationReqInput
    from sglang.srt.managers.scheduler import Scheduler

    running_steps = ["decode"]
    scheduler = SimpleNamespace(device_module=SimpleNamespace(synchronize=running_steps.clear))
    Scheduler.pause_generation(scheduler, PauseGenerationReqInput(mode="in_place"))
    assert scheduler._engine_paused
    return len(running_steps)


def padding_row_after_resume(tags):
    from sglang.srt.managers.io_struct import ResumeMemoryOccupationReqInput
    from sglang.srt.managers.scheduler_components import weight_updater
    from sglang.srt.mem_cache.memory_pool import ReqToTokenPool

    pool = ReqToTokenPool(size=2, max_context_len=2, device="cpu", enable_memory_saver=False)
    updater = weight_updater.SchedulerWeightUpdaterManager(
        tp_worker=SimpleNamespace(model_runner=SimpleNamespace(req_to_token_pool=pool)),
        draft_worker=None,
        tp_cpu_group=None,
        memory_saver_adapter=SimpleNamespace(resume=lambda tag: pool.req_to_token.fill_(GARBAGE)),
        flush_cache=None,
        is_fully_idle=None,
        offload_tags=set(tags),
    )
    updater.resume_memory_occupation(ResumeMemoryOccupationReqInput(tags=tags))
    pool.clear()  # as the flush after a resume does
    return pool.req_to_token[0].tolist()


def experts_of_an_overtaken_step():
    """Return the experts of slots 1 and 2. A step routes slot 1 to expert 5, and is copied late."""
    from sglang.srt.state_capturer.base import BaseTopkCapturer

    zeros = torch.zeros
    with mock.patch("torch.zeros", lambda *args, pin_memory=False, **kw: zeros(*args, **kw)):
        capturer = BaseTopkCapturer(
            num_tokens=3, max_batch_size=1, num_layers=1, topk_size=1, device="cpu", name="experts"
        )
    batch = SimpleNamespace(out_cache_loc=torch.tensor([1]))
    capturer.capture(0, torch.tensor([[5]]))
    output = capturer.on_forward_end(batch, False, None, no_copy_to_cpu=True)

    batch.out_cache_loc.fill_(2)
    capturer.capture(0, torch.tensor([[7]]))
    output.finalize()
    return capturer.host_cache.buffer[1:].flatten().tolist()


def measure():
    return {
        "running_steps": steps_running_after_pause(),
        "padding_row": padding_row_after_resume(["kv_cache"]),
        "padding_row_of_other_tag": padding_row_after_resume(["cuda_graph"]),
        "experts": experts_of_an_overtaken_step(),
    }
