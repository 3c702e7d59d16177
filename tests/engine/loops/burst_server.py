"""SGLang on a CPU with the scheduler's shortcuts of --fast-engine. It prints each burst."""

import importlib

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat import cpu as sglang_cpu
from rocm_rl.engine.compat import multi_step, quiet_steps

reserve = multi_step._reserve


def announced_reserve(batch, steps):
    print(f"burst of {steps} with overlap {batch.enable_overlap}", flush=True)
    return reserve(batch, steps)


def retract_new_requests(module):
    """Also retract whenever a request waits for its first token, which is otherwise a race."""
    update_running_batch = module.Scheduler.update_running_batch
    usual_interval = module.TEST_RETRACT_INTERVAL

    def update(scheduler, batch):
        new = [req for req in batch.reqs if not req.output_ids and not req.retraction_count]
        module.TEST_RETRACT_INTERVAL = 1 if new else usual_interval
        batch = update_running_batch(scheduler, batch)
        if any(req.is_retracted for req in new):
            print("retracted before its first token", flush=True)
        return batch

    module.Scheduler.update_running_batch = update


multi_step._reserve = announced_reserve
multi_step.StepClock.steps_in_burst = lambda clock: multi_step.MAX_STEPS
sglang_cpu.install_hooks()
sglang_cpu.allow_imports()
# An older SGLang registers models that transformers now has.
importlib.import_module("transformers").AutoConfig.register = lambda *args, **kwargs: None
importlib.import_module("sglang.srt.server_args")
quiet_steps.install()
import_hooks.after_import("sglang.srt.managers.scheduler", multi_step.patch_scheduler)
import_hooks.after_import("sglang.srt.managers.scheduler", retract_new_requests)
sglang_cpu.serve()
