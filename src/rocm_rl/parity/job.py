"""Carry a parity check out: the cluster first, then the referee on the hardware that it has left."""

import sys
from pathlib import Path
from typing import Any

from rocm_rl.cluster.inputs import check_local_inputs
from rocm_rl.cluster.training import cluster, environment
from rocm_rl.errors import RunError
from rocm_rl.plan.model import Plan
from rocm_rl.report.figures import parity_lines
from rocm_rl.report.run_folder import Result, RunFolder
from rocm_rl.report.screen import Screen
from rocm_rl.report.verdict import Outcome, carry_out, refuse_blocked


def _analyse(plan: Plan, seen: Any, weights: Path) -> dict[str, Any]:
    for name in ("fla", "causal_conv1d"):  # transformers would take the trainer's own kernels
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    import torch

    from rocm_rl.parity.analysis import Analysis, Rounded, temperatures
    from rocm_rl.parity.referee import Referee

    run, rounded = plan.runs[0], None
    fits = plan.host.gpu and (run.miniature or 5 * plan.model.parameters < plan.host.gpu.memory)
    device = "cuda" if fits else "cpu"
    if run.settings.model.dtype == "bf16":
        referee = Referee(weights, torch.bfloat16, device)
        rounded = Rounded(
            [referee.scores(one.tokens, temperatures(run)) for one in seen.samples], referee.outputs(seen.traced)
        )
        del referee
    return Analysis(run, seen, Referee(weights, torch.float32, device), rounded).result()


def check_parity(plan: Plan, run_dir: Path, screen: Screen) -> Result:
    def work(folder: RunFolder, outcome: Outcome) -> None:
        with cluster(run, folder, screen, outcome) as (roles, inputs), screen.progress("scoring"):
            from rocm_rl.parity.observe import observe  # it imports Ray, which had to be prepared first

            seen, weights = observe(roles, inputs), roles.sources.weights
        with (
            screen.library_output_to(folder.logs / "referee.log"),
            screen.progress("the referee"),
            environment(run.env),
        ):
            outcome.facts["parity"] = parity = _analyse(plan, seen, weights)
        screen.say("\n".join(parity_lines(parity)))
        if side := parity["side"]:
            raise RunError(
                f"{'Both sides are' if side == 'both' else f'The {side} is'} off: {parity['findings'][0]['place']}."
            )

    run = plan.runs[0]
    refuse_blocked(plan)
    check_local_inputs(run, run_dir.absolute())
    return carry_out(work, plan, run_dir, screen, platform=run.platform, engine=run.engine.kind)
