"""verl's single turn, with the workload's token limit and reward."""

import random
from functools import cache
from typing import Any

from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from vllm.sampling_params import RequestOutputKind

from benchmarks import gsm8k
from benchmarks.job import Job
from benchmarks.peers.settings import vllm_sampling
from benchmarks.workloads import GROUP_SIZE

_load_job = cache(Job.load)


class BenchmarkLoop(SingleTurnAgentLoop):
    def __init__(self, *args: Any, folder: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.job = _load_job(folder)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        workload = self.job.workload
        sample_index = row["extra_info"]["index"] * GROUP_SIZE + row["session_id"]
        limit = workload.response_limit(sample_index)
        sampling_params = sampling_params | vllm_sampling(workload) | {"max_tokens": limit}
        if self.job.side != "verl-async":  # that loop must see a request's first token to pause it
            sampling_params["output_kind"] = RequestOutputKind.FINAL_ONLY  # saves work per token
        output = await super().run(sampling_params, **row)
        if workload.forced_lengths:
            self.job.record_request_end(int(row["global_steps"]) - 1, len(output.response_ids))

        # A reward that is set here saves verl the call to its reward workers.
        if workload.learns:
            response = self.tokenizer.decode(output.response_ids, skip_special_tokens=True)
            output.reward_score = gsm8k.score(response, row["extra_info"]["label"])
        else:
            output.reward_score = random.random()
        output.extra_fields["reward_extra_info"] = {}
        return output
