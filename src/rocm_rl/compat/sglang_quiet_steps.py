"""Shorten SGLang 0.5.17's bookkeeping for a decode step in which no request ends or reports.

It makes some twenty calls for each request in each step, so with a small model the GPU waits for it. In a quiet step
they all come to appending a token and its log-prob. This holds for our own requests, which ask for nothing else.
"""

from typing import Any

VERSION = "0.5.17"


def _is_quiet(request: Any, token: int, report_every: int) -> bool:
    length, sampling = len(request.output_ids) + 1, request.sampling_params
    ended = request.finished_reason or request.to_finish or request.is_retracted
    stops = token in (sampling.stop_token_ids or ()) or token in (request.eos_token_ids or ())
    due = length >= sampling.max_new_tokens or length % report_every == 0
    return request.return_logprob and request.mamba_ping_pong_track_buffer is None and not (ended or stops or due)


def install() -> None:
    from sglang.srt.managers.scheduler_components.batch_result_processor import SchedulerBatchResultProcessor as Results
    from sglang.srt.managers.scheduler_components.output_streamer import DEFAULT_FORCE_STREAM_INTERVAL as report_every

    def process(self: Any, batch: Any, result: Any) -> None:
        if not batch.spec_algorithm.is_none() or result.routed_experts_output is not None:
            return original(self, batch, result)
        if result.copy_done is not None:
            result.copy_done.synchronize()
        pairs = list(zip(batch.reqs, result.next_token_ids.tolist(), strict=True))
        if not all(_is_quiet(request, token, report_every) for request, token in pairs):
            return original(self, batch, result)
        for (request, token), log_prob in zip(pairs, result.logits_output.next_token_logprobs.tolist(), strict=True):
            request.output_ids.append(token)
            request.logprob.output_token_logprobs_idx.append(token)
            request.logprob.output_token_logprobs_val.append(log_prob)
        self.metrics_reporter.num_generated_tokens += len(pairs)
        self.metrics_reporter.forward_ct_decode += 1
        self.metrics_reporter.report_decode_stats(result.can_run_cuda_graph, batch)

    original, Results.process_batch_result_decode = Results.process_batch_result_decode, process
