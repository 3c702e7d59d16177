"""Under every kind of algorithm, each training flag changes the gradient or is refused."""

import random
from functools import cache

import pytest

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import option
from rocm_rl.config.settings import AlgorithmSettings
from tests import jobs
from tests.algorithms.tabular import MOVED, STOP, World, moved, train_once
from tests.algorithms.users_code import POST_PROCESS, algorithm_flag

KL_LOSS = "--use-kl-loss --kl-loss-coef 0.3"
MIS = "--use-tis --custom-tis-function-path compute_mis_weights_with_cp"
REJECTION = f"{MIS} --use-rs"
OPD = "--use-opd --rm-url http://127.0.0.1:1/generate"
# Each flag's value, and the flags of the option that it belongs to.
FLAGS = {
    "advantage_estimator": ("cispo", ""),
    "eps_clip": ("9", ""),
    "eps_clip_high": ("9", ""),
    "eps_clip_c": ("1.01", ""),
    "use_kl_loss": ("--kl-loss-coef 0.3", ""),
    "kl_loss_coef": ("0.6", KL_LOSS),
    "kl_loss_type": ("k3", KL_LOSS),
    "use_unbiased_kl": ("", KL_LOSS),
    "kl_coef": ("0.3", ""),
    "entropy_coef": ("0.3", ""),
    "calculate_per_token_loss": ("", ""),
    "disable_grpo_std_normalization": ("", ""),
    "disable_rewards_normalization": ("", ""),
    "normalize_advantages": ("", ""),
    "gamma": ("0.5", ""),
    "overlong_buffer_len": ("1", ""),
    "overlong_penalty_factor": ("0.3", "--overlong-buffer-len 1"),
    "pg_loss_divisor": ("7", ""),
    "use_rollout_logprobs": ("", ""),
    "use_opsm": ("", ""),
    "opsm_delta": ("9", "--use-opsm"),
    "opsm_from_engine": ("", "--use-opsm"),
    "use_tis": ("", ""),
    "tis_clip": ("1.05", "--use-tis"),
    "tis_clip_low": ("0.95", "--use-tis"),
    "custom_tis_function_path": ("icepop_function", "--use-tis --tis-clip 1.05"),
    "tis_level": ("sequence", MIS),
    "tis_mode": ("mask", f"{MIS} --tis-upper-bound 1.05"),
    "tis_lower_bound": ("0.95", f"{MIS} --tis-mode clip"),
    "tis_upper_bound": ("1.05", MIS),
    "tis_batch_normalize": ("", f"{MIS} --tis-upper-bound 1.05"),
    "use_rs": ("", f"{MIS} --tis-upper-bound 1.05"),
    "rs_level": ("sequence", f"{REJECTION} --rs-upper-bound 1.05"),
    "rs_lower_bound": ("0.95", REJECTION),
    "rs_upper_bound": ("1.05", REJECTION),
    "rs_veto_threshold": ("0.95", REJECTION),
    "use_opd": ("--rm-url http://127.0.0.1:1/generate", ""),
    "opd_kl_coef": ("0.3", OPD),
    "opd_log_prob_top_k": ("2", OPD),
    "opd_reward_weight_mode": ("teacher_p", f"{OPD} --opd-log-prob-top-k 2"),
}
NOT_IN_THE_LOSS = {
    "custom_algorithm_path": "it is among the algorithms below",
    "loss_type": "it is among the algorithms below",
    "opd_type": "it says where the teacher runs, and both places give one gradient",
    "opd_teacher_load": "it names the teacher",
    "opd_top_k_strategy": "it has one value",
    "score_first": "it turns off shortcuts that change no gradient",
    "skip_actor_forward_only": "it turns on a shortcut that changes no gradient",
    "use_rollout_entropy": "it arms a checker",
    "use_rollout_routing_replay": "it changes the forward pass: see tests/trainer/integration",
    "use_routing_replay": "it changes the forward pass: see tests/trainer/integration",
    "enable_mtp_training": "it trains a layer of its own, which tests/trainer/integration covers",
    "mtp_loss_scaling_factor": "it weighs that layer's loss",
}
ALGORITHMS = {
    "grpo": "",
    "gspo": "--advantage-estimator gspo",
    "cispo": "--advantage-estimator cispo",
    "reinforce++": "--advantage-estimator reinforce_plus_plus --normalize-advantages",
    "reinforce++-baseline": (
        "--advantage-estimator reinforce_plus_plus_baseline --normalize-advantages"
    ),
    "from-scratch": algorithm_flag("Reinforce"),
    "own-loss": algorithm_flag("OwnLoss"),
    "extended-loss": algorithm_flag("ExtendedLoss"),
    "own-advantages": algorithm_flag("OwnAdvantages"),
    "own-weights": algorithm_flag("OwnWeights"),
    "post-processed": POST_PROCESS,
    "sft": "--loss-type sft_loss",
}
IN_CI = ("grpo", "from-scratch", "sft")
# Stale samples in a later step, of uneven lengths: every ratio, clip and denominator matters.
WORLD = World(old=MOVED, current=moved(MOVED, 0.4, seed=12), stops=(STOP,))


@cache
def gradient(flags):
    """Return the gradient on one seeded rollout, or None if the flags are refused."""
    draws = 3 * WORLD.draws()
    random.Random(0).shuffle(draws)
    size = 1 if "sft_loss" in flags else 4
    samples = [WORLD.sample(*pair) for pair in draws]
    groups = [samples[start : start + size] for start in range(0, len(samples), size)]
    try:
        return train_once(f"--score-first {flags}", WORLD, groups).gradient
    except UsageError:
        return None


def with_value(name):
    return f"{option(name)} {FLAGS[name][0]}".strip()


def is_ignored(name, context):
    given = with_value(name)
    if given in context:
        return False
    changed = gradient(f"{context} {given}")
    return changed is not None and bool((changed - gradient(context)).abs().max() < 1e-5)


def test_every_algorithm_flag_is_listed():
    assert {*FLAGS, *NOT_IN_THE_LOSS} == set(AlgorithmSettings.model_fields)


@pytest.mark.parametrize(
    "algorithm",
    [pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in ALGORITHMS],
)
def test_each_flag_changes_the_gradient_or_is_refused(algorithm):
    contexts = {name: f"{ALGORITHMS[algorithm]} {needed}" for name, (_, needed) in FLAGS.items()}
    assert [name for name in FLAGS if is_ignored(name, contexts[name])] == []


def test_grpo_takes_every_flag_but_the_discount():
    jobs_flags = {name: f" {needed} {with_value(name)}" for name, (_, needed) in FLAGS.items()}
    assert [name for name, flags in jobs_flags.items() if gradient(flags) is None] == ["gamma"]


@pytest.mark.parametrize(
    "name", [name for name, (_, needed) in FLAGS.items() if needed and name != "kl_loss_type"]
)
def test_a_parameter_without_its_option_is_refused(name):
    with pytest.raises(UsageError, match=option(name)):
        jobs.plan(with_value(name))


def test_the_estimator_of_a_kl_loss_that_is_off_is_listed_as_without_effect():
    assert "--kl-loss-type" in jobs.plan("--kl-loss-type low_var_kl").without_effect


def test_an_option_can_be_turned_off_after_its_parameters():
    assert not jobs.plan("--use-tis --tis-clip 5 --no-use-tis").runs[0].settings.algorithm.use_tis


def test_a_flag_that_a_users_class_reads_is_accepted():
    flags = (
        jobs.plan(f"{algorithm_flag('AppliesFlagsItself')} --tis-clip 5").runs[0].settings.algorithm
    )
    assert flags.tis_clip == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{algorithm_flag('HasAttributesOfItsOwn')} --eps-clip 0.1", "does not read --eps-clip"),
        (
            f"{algorithm_flag('AppliesFlagsItself')} --use-tis --tis-clip-low 0.5",
            "does not read --tis-clip-low",
        ),
        (
            f"{algorithm_flag('AppliesFlagsItself')} {MIS}",
            "does not read --custom-tis-function-path",
        ),
        (f"{algorithm_flag('OwnAdvantages')} {POST_PROCESS}", "would each set the advantages"),
        (
            "--loss-type sft_loss --n-samples-per-prompt 1 --rollout-temperature 0.8",
            "Drop --rollout-temperature",
        ),
        (
            f"--loss-type sft_loss --n-samples-per-prompt 1 {POST_PROCESS}",
            "Drop --custom-reward-post-process-path",
        ),
        (f"{MIS} --tis-clip 5", "--tis-clip needs --use-tis, without MIS"),
        ("--mtp-loss-scaling-factor 0.5", "needs --enable-mtp-training"),
        ("--sglang-quantization awq", "can be quantised only by"),
        ("--sglang-torchao-config int8wo", "can be quantised only by"),
        ("--sglang-modelopt-quant fp8", "can be quantised only by"),
        ("--sglang-load-format bitsandbytes", "can be quantised only by"),
        ("--sglang-json-model-override '{\"rope_theta\": 1}'", "not the trainer's"),
        (
            "--sglang-preferred-sampling-params '{\"min_p\": 0.2}'",
            "would not sample from the policy",
        ),
        ("--sglang-speculative-accept-threshold-acc 0.5", "would not sample from the policy"),
    ],
)
def test_a_flag_that_training_would_lose_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        jobs.plan(flags)


def test_a_job_without_a_trainer_may_quantise_its_engine():
    assert (
        "--quantization"
        in jobs.plan("--debug-rollout-only --sglang-quantization fp8").runs[0].engine.args
    )
