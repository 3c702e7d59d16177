"""The flags that an algorithm reads."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from rocm_rl.config.settings import algorithm_rules
from rocm_rl.config.settings.section import Component, Section, flag

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings

# Each value NAME is the module algorithms/NAME.py, which sets ALGORITHM to its class.
Estimator = Literal[
    "grpo", "gspo", "cispo", "reinforce_plus_plus", "reinforce_plus_plus_baseline", "ppo"
]
Level = Literal["token", "sequence", "geometric"]


class AlgorithmSettings(Section):
    """How rewards become advantages, and advantages a loss."""

    advantage_estimator: Estimator = flag(
        "grpo", "the algorithm. Both forms of REINFORCE++ need --normalize-advantages"
    )
    custom_algorithm_path: str | None = flag(
        None, "your rocm_rl.Algorithm, as package.module.name or file.py:name"
    )
    eps_clip: NonNegativeFloat = flag(0.2, "the policy ratio is clipped below at 1 minus this")
    eps_clip_high: NonNegativeFloat | None = flag(
        None, "the policy ratio is clipped above at 1 plus this (default: --eps-clip)"
    )
    use_kl_loss: bool = flag(
        False, "load a reference model and compute the KL to it, even at weight 0"
    )
    kl_loss_coef: NonNegativeFloat = flag(0.0, "weight of the KL loss. Needs --use-kl-loss")
    kl_loss_type: Literal["k1", "k2", "k3", "low_var_kl"] = flag(
        "k1", "estimator of the KL loss. low_var_kl is k3, clamped"
    )
    kl_coef: NonNegativeFloat = flag(
        0.0, "subtract this times the summed KL to the reference from the advantage"
    )
    entropy_coef: float = flag(0.0, "weight of the entropy bonus")
    use_tis: bool = flag(
        False,
        "truncated importance sampling: weight the policy loss by the clamped ratio of the "
        "trainer's probability to the engine's (default: on if samples can be stale)",
    )
    tis_clip: PositiveFloat = flag(2.0, "upper clamp of the TIS ratio")
    tis_clip_low: NonNegativeFloat = flag(0.0, "lower clamp of the TIS ratio")
    calculate_per_token_loss: bool = flag(
        False, "average the loss over tokens rather than over samples"
    )
    score_first: bool = flag(
        False, "always compute the old log-probs in a separate pass, and skip no backward pass"
    )
    use_rollout_entropy: bool = flag(
        False, "make --ci-test check the mean entropy against its ceiling. It is always logged"
    )
    use_rollout_routing_replay: bool = flag(
        False,
        "route each token to the experts that the engine chose for it. Needs a MoE and SGLang",
    )
    use_routing_replay: bool = flag(
        False, "route each token in every step as the trainer's scoring pass did. Needs a MoE"
    )
    enable_mtp_training: bool = flag(
        False,
        "train the multi-token-prediction (MTP) layer with its own loss. "
        "Needs a model with one such layer, and no LoRA",
    )
    mtp_loss_scaling_factor: NonNegativeFloat = flag(0.2, "weight of the MTP loss")

    # Variants of the advantage
    disable_grpo_std_normalization: bool = flag(
        False, "do not divide advantages by the group's standard deviation (Dr.GRPO)"
    )
    disable_rewards_normalization: bool = flag(
        False, "neither subtract the group's mean nor divide by its standard deviation"
    )
    normalize_advantages: bool = flag(
        False, "whiten the advantages over all trained tokens of a rollout"
    )
    gamma: Annotated[float, Field(gt=0, le=1)] = flag(
        1.0, "REINFORCE++ and PPO: discount for each token"
    )
    overlong_buffer_len: NonNegativeInt = flag(
        0,
        "penalise a response that comes within so many tokens of --rollout-max-response-len. "
        "Single turns only",
    )
    overlong_penalty_factor: NonNegativeFloat = flag(
        1.0, "the overlong penalty of a response that reaches the limit"
    )

    # Variants of the loss
    loss_type: Literal["policy_loss", "sft_loss"] = flag(
        "policy_loss", "sft_loss trains on the data's conversations, with no engine and no reward"
    )
    pg_loss_divisor: PositiveFloat | None = flag(
        None,
        "divide a sample's policy loss by this, and not by its length. "
        "Not with --calculate-per-token-loss",
    )
    eps_clip_c: Annotated[float, Field(gt=1)] | None = flag(
        None, "dual clip: upper bound on the ratio of a token with a negative advantage"
    )
    use_rollout_logprobs: bool = flag(
        False, "use the engine's log-probs as those of the old policy. Not with --use-tis"
    )
    use_opsm: bool = flag(
        False,
        "off-policy sequence masking: drop the loss of a sample that has a negative advantage "
        "and has drifted too far",
    )
    opsm_delta: NonNegativeFloat = flag(
        1e-4, "OPSM: limit on the mean drop of a sample's log-probs"
    )
    opsm_from_engine: bool = flag(
        False,
        "OPSM: measure the drop from the engine's log-probs (default: on if samples can be stale)",
    )
    use_unbiased_kl: bool = flag(
        False, "weight the KL loss by the ratio to the policy that sampled. Needs --use-kl-loss"
    )
    skip_actor_forward_only: bool = flag(
        False,
        "take the old log-probs from the training step, even under --ci-test. Needs one step a "
        "rollout, and no dropout, --kl-coef, teacher, MIS or --score-first",
    )

    # Alternatives to TIS's clamp
    custom_tis_function_path: str | None = flag(
        None,
        "replaces the clamp of --use-tis: icepop_function, compute_mis_weights_with_cp "
        "(masked importance sampling, MIS), or your function",
    )
    tis_level: Level = flag(
        "token", "MIS: a token's own ratio, the product over its sample, or their geometric mean"
    )
    tis_mode: Literal["truncate", "clip", "mask"] = flag(
        "truncate", "MIS: what happens to a weight that is out of bounds"
    )
    tis_lower_bound: NonNegativeFloat | None = flag(
        None, "MIS: lower bound of a weight (default: 1 over the upper bound)"
    )
    tis_upper_bound: PositiveFloat = flag(2.0, "MIS: upper bound of a weight")
    tis_batch_normalize: bool = flag(False, "MIS: scale a rollout's weights to a mean of 1")
    use_rs: bool = flag(
        False, "MIS: rejection sampling, which masks the tokens whose ratio is out of bounds"
    )
    rs_level: Level = flag("token", "rejection sampling: the level of its ratio, as in --tis-level")
    rs_lower_bound: NonNegativeFloat | None = flag(
        None, "rejection sampling: lower bound (default: that of a weight)"
    )
    rs_upper_bound: PositiveFloat | None = flag(
        None, "rejection sampling: upper bound (default: that of a weight)"
    )
    rs_veto_threshold: NonNegativeFloat | None = flag(
        None, "rejection sampling: one token's ratio below this masks its whole sample"
    )

    # On-policy distillation
    use_opd: bool = flag(
        False, "on-policy distillation: subtract each token's KL to a teacher from its advantage"
    )
    opd_type: Literal["sglang", "megatron"] | None = flag(
        None, "where the teacher runs: on an SGLang server at --rm-url, or in the trainer"
    )
    opd_kl_coef: NonNegativeFloat = flag(1.0, "weight of the KL to the teacher")
    opd_teacher_load: str | None = flag(
        None, "Hugging Face folder or hub id of a teacher that runs in the trainer"
    )
    opd_log_prob_top_k: NonNegativeInt = flag(
        0,
        "take the KL to the teacher as a loss, over so many of the student's likeliest tokens. "
        "Needs --opd-type sglang and single turns on SGLang, with no draft and no --fast-engine",
    )
    opd_top_k_strategy: Literal["only-student"] = flag(
        "only-student", "whose likeliest tokens --opd-log-prob-top-k takes"
    )
    opd_reward_weight_mode: Literal["student_p", "teacher_p", "none"] = flag(
        "student_p", "how the tokens of --opd-log-prob-top-k are weighted"
    )

    @property
    def is_supervised(self) -> bool:
        return self.loss_type == "sft_loss"

    @property
    def has_critic(self) -> bool:
        return self.advantage_estimator == "ppo" and not self.is_supervised

    @property
    def has_group_baseline(self) -> bool:
        """Say whether a group of equal rewards teaches nothing."""
        if self.use_opd or self.is_supervised or self.has_critic:
            return False
        if self.advantage_estimator == "reinforce_plus_plus":
            return False
        return not self.disable_rewards_normalization

    @property
    def teacher(self) -> Literal["sglang", "megatron"] | None:
        """Return where the teacher of distillation runs, if there is one."""
        if not self.use_opd:
            return None
        if self.opd_type:
            return self.opd_type
        return "megatron" if self.opd_teacher_load else "sglang"

    @property
    def correction(self) -> Literal["tis", "icepop", "mis", "own"] | None:
        """Return what corrects for the difference between engine and trainer, if anything.

        Miles' and slime's functions are recognised by name. "own" is a function of the user's.
        """
        path = self.custom_tis_function_path or "vanilla_tis_function"
        name = "" if ".py:" in path else path.rpartition(".")[2]
        if name == "compute_mis_weights_with_cp":
            return "mis" if self.use_tis or self.use_rs else None
        if not self.use_tis:
            return None
        if name == "vanilla_tis_function":
            return "tis"
        if name == "icepop_function":
            return "icepop"
        return "own"

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if self.kl_loss_coef and not self.use_kl_loss:
            yield "--kl-loss-coef needs --use-kl-loss."
        if self.is_supervised:
            yield from algorithm_rules.sft_problems(job)
        else:
            yield from algorithm_rules.distillation_problems(job)
            yield from algorithm_rules.policy_loss_problems(job)

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["gamma"],
            is_on=self.advantage_estimator in ("reinforce_plus_plus", "ppo"),
            why_off="only reinforce_plus_plus and ppo discount",
        )
        yield Component(
            reads=["kl_loss_type"],
            is_on=self.use_kl_loss,
            why_off="it is the estimator of --use-kl-loss, which is off",
        )
        yield Component(
            reads=[
                "tis_level",
                "tis_mode",
                "tis_lower_bound",
                "tis_upper_bound",
                "tis_batch_normalize",
            ],
            is_on=self.correction in ("mis", "own"),
            why_off=f"it belongs to MIS: {algorithm_rules.MIS}",
        )
        yield Component(
            reads=[
                "advantage_estimator",
                "rm_type",
                "custom_rm_path",
                "colocate",
                "rollout_num_gpus",
            ],
            is_on=not self.is_supervised,
            why_off="supervised training has no engine and no reward",
        )
        yield Component(
            reads=["rollout_max_response_len"],
            is_on=not self.is_supervised,
            why_off="--rollout-max-context-len limits a conversation",
        )
