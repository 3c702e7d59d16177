"""SGLang on a CPU with the scheduler's shortcuts of --fast-engine. It prints each burst."""

import importlib

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.engine.compat import cpu as sglang_cpu
from rocm_rl.engine.compat import multi_step, quiet_steps

reserve = multi_step._reserve


def announced_reserve(batch, steps):
    print(f"burst of {steps} with overlap {batch.enable_overlap}", flush=True)
    return reserve(batch, steps)


multi_step._reserve = announced_reserve
multi_step.StepClock.steps_in_burst = lambda clock: multi_step.MAX_STEPS
sglang_cpu.install_hooks()
sglang_cpu.allow_imports()
# An older SGLang registers models that transformers now has.
importlib.import_module("transformers").AutoConfig.register = lambda *args, **kwargs: None
importlib.import_module("sglang.srt.server_args")
quiet_steps.install()
import_hooks.after_import("sglang.srt.managers.scheduler", multi_step.patch_scheduler)
sglang_cpu.serve()
