"""The flags that choose the trainer's layers and kernels."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveInt

from rocm_rl.config.settings.section import Component, Fraction, Section, flag

if TYPE_CHECKING:
    from rocm_rl.config.settings.job import Settings

AttentionBackend = Literal["auto", "flash", "fused", "unfused", "local", "triton", "torch", "sdpa"]
NO_TRANSFORMER_ENGINE = "it picks a Transformer Engine kernel, and our own layers run"


class LayerSettings(Section):
    """Which layers and kernels the trainer runs, and what it recomputes."""

    transformer_impl: Literal["local", "transformer_engine"] | None = flag(
        None, "run our layers, or Transformer Engine's (default: its layers where it is installed)"
    )
    attention_backend: AttentionBackend | None = flag(
        None,
        "the trainer's attention (default: a trial on the GPU picks it). auto is Transformer "
        "Engine's own choice, and flash, fused and unfused are its kernels. local is our layer, "
        "and triton, torch and sdpa are its kernels. triton and torch need bf16 and packed "
        "sequences, with no context parallelism or dropout. triton needs heads of size 64 or 128",
    )
    cp_comm_type: Literal["p2p", "a2a", "all_gather"] | None = flag(
        None,
        "how Transformer Engine's attention exchanges tokens under context parallelism "
        "(default: p2p)",
    )
    deterministic_mode: bool = flag(
        False, "make the trainer use only kernels that give the same result every time"
    )
    recompute_granularity: Literal["full", "selective"] | None = flag(
        None, "which activations the backward pass recomputes"
    )
    recompute_method: Literal["uniform", "block"] = flag(
        "uniform", "how layers are grouped for full recomputation"
    )
    recompute_num_layers: PositiveInt = flag(
        1, "layers in a recomputed group. With uniform, it must divide each stage's layers"
    )
    gradient_accumulation_fusion: bool | None = flag(
        None,
        "accumulate weight gradients inside the GEMM "
        "(default: where Transformer Engine and Apex's extension are installed)",
    )
    rope_fusion: bool = flag(True, "use Transformer Engine's fused rotary embedding")
    fused_kernels: bool = flag(
        True, "use our Triton kernels and packed attention. When off, plain torch versions run"
    )
    disable_jit_fuser: bool = flag(
        False, "do not compile Megatron's small fused functions, or FSDP's layers"
    )
    attention_dropout: Fraction = flag(0.0, "dropout on attention weights")
    hidden_dropout: Fraction = flag(0.0, "dropout on hidden states")
    attention_softmax_in_fp32: bool = flag(
        False, "use an fp32 softmax in unfused attention. Fused kernels always do"
    )
    accumulate_allreduce_grads_in_fp32: bool = flag(True, "accumulate and reduce gradients in fp32")
    overlap_grad_reduce: bool = flag(
        False, "reduce each bucket of gradients during the last micro-batch's backward pass"
    )
    overlap_param_gather: bool = flag(
        False,
        "gather the new weights in the background after a step, so that a layer waits only for "
        "its own. Needs --overlap-grad-reduce",
    )
    ddp_bucket_size: PositiveInt | None = flag(
        None, "parameters in a bucket of --overlap-grad-reduce (default: 40 million or more)"
    )
    moe_token_dispatcher_type: Literal["allgather", "alltoall", "flex"] = flag(
        "alltoall",
        "how tokens reach their experts. allgather, and flex without DeepEP, run as alltoall",
    )
    moe_enable_deepep: bool = flag(False, "use DeepEP with the flex dispatcher")
    moe_grouped_gemm: bool | None = flag(
        None,
        "run the experts on Transformer Engine's grouped GEMM. When off, they run on ours "
        "(default: a trial on the GPU picks)",
    )
    moe_permute_fusion: bool = flag(False, "use Transformer Engine's fused token permutation")
    seed: PositiveInt = flag(1234, "the trainer's random seed")
    train_env_vars: dict[str, Any] = flag(
        {}, "JSON: further environment variables for the trainer's processes"
    )

    @property
    def uses_own_attention(self) -> bool:
        """Say whether our attention layer runs, and not Transformer Engine's."""
        if self.transformer_impl == "local":
            return True
        return self.attention_backend in ("local", "triton", "torch", "sdpa")

    @property
    def trainer_env(self) -> dict[str, str]:
        """Return --train-env-vars with each value as a string."""
        return {name: str(value) for name, value in self.train_env_vars.items()}

    def find_problems(self, job: "Settings") -> Iterator[str]:
        if self.overlap_param_gather and not self.overlap_grad_reduce:
            yield "--overlap-param-gather needs --overlap-grad-reduce, which makes the buckets."

    def components(self, job: "Settings") -> Iterator[Component]:
        yield Component(
            reads=["ddp_bucket_size"],
            is_on=self.overlap_grad_reduce,
            why_off="--overlap-grad-reduce is off",
        )
        yield Component(
            reads=["cp_comm_type", "rope_fusion", "moe_grouped_gemm", "moe_permute_fusion"],
            is_on=self.transformer_impl != "local",
            why_off=NO_TRANSFORMER_ENGINE,
        )
        yield Component(
            reads=["cp_comm_type"],
            is_on=not self.uses_own_attention,
            why_off="our own attention runs, and gathers the keys and values",
        )
