"""Explain each check in plain words, as the question that it answers."""

from typing import Any

from rocm_rl.run.report.page.charts import format_number

QUESTIONS = {
    "weight_version": "Do the engines sample with the newest weights?",
    "eval_weight_version": "Does an evaluation sample with the weights that it reports?",
    "push_verified": "Does a weight update reach every tensor of every engine?",
    "weight_update_equal": "Does the first weight update leave the untrained model as it was?",
    "draft_updated": "Does the speculative draft model get the new weights too?",
    "adapter_applied": "Do the engines really use the LoRA adapter?",
    "model_hash": "Was the checkpoint loaded exactly as it was saved?",
    "sampled_tokens": "Are only tokens trained that the model itself sampled?",
    "log_prob_gap": "Do trainer and engine agree on how likely each token is?",
    "log_prob_gap_after_push": "Do trainer and engine still agree after the last weight update?",
    "log_probs_vs_engine": "Do trainer and engine agree on average?",
    "log_probs_vs_reference": "Is the untrained model the same as its reference?",
    "initial_kl_loss": "Is the KL penalty zero before anything is trained?",
    "entropy_floor": "Does the model still have a choice of tokens?",
    "entropy_ceiling": "Is the model's output far from random?",
    "ppo_kl": "Does the trainer give the same log-probs twice, with the same weights?",
    "pg_clipfrac": "Is nothing clipped while the weights are still unchanged?",
    "routing_replay": "Does the trainer use the experts that the engine used?",
    "mtp_loss": "Does the multi-token prediction layer predict well?",
    "mtp_gradient": "Is the multi-token prediction layer trained?",
    "mtp_only_gradient": "Does the multi-token loss leave the rest of the model alone?",
    "eval_metric_key": "Does the evaluation report the metric that you named?",
    "eval_metric": "Did an evaluation reach your threshold?",
    "mixed_rewards": "Do some responses to a prompt score better than others?",
    "gradient_norm": "Did any step have a gradient to learn from?",
    "reward_rise": "Did the reward rise?",
    "gradient": "Does the trainer compute the same gradients as transformers?",
    "gradient_counted_once": "Is each gradient counted once across the GPUs?",
    "gradient_norm_vs_referee": "Is the gradient as large as in transformers?",
    "critic_values": "Does the critic compute the same values as transformers?",
    "critic_gradient": "Does the critic get the same gradients as in transformers?",
    "critic_gradient_counted_once": "Is each of the critic's gradients counted once?",
    "critic_gradient_norm_vs_referee": "Is the critic's gradient as large as in transformers?",
    "request_errors": "Did the server answer every request?",
    "gsm8k_accuracy": "Does the served model solve enough GSM8K problems?",
}
# The self-test's checks are named after a code path and a moment, as in `decode_before`.
QUESTIONS_BY_PREFIX = {
    "parity": "Do engine and trainer compute the same as transformers?",
    "trainer": "Does the trainer compute the same as transformers?",
    "prefill": "Does the engine read a prompt as transformers does?",
    "engine": "Does the engine read images as transformers does?",
    "decode": "Does the engine generate as transformers does?",
}
STATUS_WORDS = {"reported": "measured only", "disabled": "not enforced"}


def question(check: dict[str, Any]) -> str:
    name = str(check["name"])
    prefix = name.partition("_")[0]
    return QUESTIONS.get(name) or QUESTIONS_BY_PREFIX.get(prefix, name)


def status_words(check: dict[str, Any]) -> str:
    return STATUS_WORDS.get(check["status"], str(check["status"]))


def _value_text(value: float | str) -> str:
    return value if isinstance(value, str) else format_number(value)


def finding(check: dict[str, Any]) -> str:
    """Say what was measured, and what it was held against."""
    meaning = check["meaning"].rstrip(",")
    subject = meaning[:1].upper() + meaning[1:]
    value = check["value"]
    bound = check["bound"]
    if value is None:  # result.json has null for NaN, too
        return f"{subject}: {'not measured' if check['status'] == 'disabled' else 'not a number'}."
    measured = f"{subject}: {_value_text(value).rstrip('.')}"
    if bound is None:
        return f"{measured}."
    if value == bound and check["status"] == "passed":
        return f"{measured}, as required."
    if isinstance(bound, str):
        return f"{measured}. Required: {bound}."
    return f"{measured}. The limit is {_value_text(bound)}."
