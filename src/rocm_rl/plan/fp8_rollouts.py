"""Plan FP8 rollouts: their format, and the engine layouts that split a model into whole blocks.

An FP8 --hf-checkpoint implies --sglang-quantization fp8. From there on both kinds of job are alike.
"""

from collections.abc import Iterator

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import Flags, option, to_settings
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.settings import Settings
from rocm_rl.config.settings.engine import FP8_BLOCK_SIZES, has_fp8_rollouts
from rocm_rl.models.fp8 import Fp8Format, stored_format
from rocm_rl.models.shape import Config, ModelShape, shape_of
from rocm_rl.plan.parallel_rules import divisors
from rocm_rl.rocm.host import Host
from rocm_rl.rocm.sglang_versions import (
    BEGIN_FP8_UPDATE,
    END_FP8_UPDATE,
    HOOKED_RELEASES,
    has_update_sessions,
    is_release,
)

ONE_GPU = ServerFlags({})
ARCHS_WITHOUT_FP8 = ("gfx908", "gfx90a", "gfx1100", "gfx1101", "gfx1151", "sm80", "sm86")
# The values of these SGLang flags under which `engine/compat/fp8_loading.py` takes effect.
USUAL_LOADING = {"load_format": ("auto", "safetensors"), "startup_weight_load_mode": ("serial",)}


def _attention_widths(shape: ModelShape, tp: int) -> dict[str, float]:
    latent = shape.latent
    if latent:
        heads = shape.heads / tp
        return {
            "query latent": latent.q_lora_rank,
            "KV latent": latent.kv_lora_rank,
            "queries": heads * (latent.qk_nope_head_dim + latent.qk_rope_head_dim),
            "keys and values": heads * (latent.qk_nope_head_dim + latent.v_head_dim),
            "attention output": heads * latent.v_head_dim,
        }
    widths = {
        "queries": shape.heads * shape.head_dim / tp,
        "keys": max(1, shape.kv_heads / tp) * shape.head_dim,
    }
    if shape.delta_net:
        widths["GatedDeltaNet keys"] = shape.delta_net.key_width / tp
        widths["GatedDeltaNet values"] = shape.delta_net.value_width / tp
    return widths


def _mlp_widths(shape: ModelShape, server: ServerFlags) -> dict[str, float]:
    widths = {}
    if not all(map(shape.has_experts, range(shape.layers))):
        widths["MLP"] = shape.ffn / server.number("moe_dense_tp_size", server.tp)
    if shape.experts:
        # With an all-to-all backend each rank has whole experts, and its own shared expert.
        has_all_to_all = server.text("moe_a2a_backend") not in ("", "none")
        shared_tp = 1 if has_all_to_all else server.tp
        routed_tp = max(1, shared_tp // server.number("ep_size", 1))
        widths["experts"] = shape.experts.moe_intermediate_size / routed_tp
        widths["shared expert"] = shape.experts.shared_size / shared_tp
    return widths


def partial_blocks(shape: ModelShape, server: ServerFlags, block: int) -> dict[str, float]:
    """Return the widths on one rank of an engine that are not a whole number of blocks."""
    attention_tp = max(1, server.tp // server.attention_dp)
    widths = {"hidden state": float(shape.hidden)}
    widths |= _attention_widths(shape, attention_tp) | _mlp_widths(shape, server)
    return {name: width for name, width in widths.items() if width % block}


def with_width(server: ServerFlags, tp: int) -> ServerFlags:
    return ServerFlags(server | {"tp_size": [str(tp)]})


def largest_block(shape: ModelShape) -> int | None:
    """Return the largest block size that divides the sizes of the whole model."""
    fitting = [block for block in FP8_BLOCK_SIZES if not partial_blocks(shape, ONE_GPU, block)]
    return fitting[0] if fitting else None


def with_fp8_flags(flags: Flags, config: Config) -> tuple[Flags, list[str]]:
    """Return the flags with the quantisation and the block size settled, and notes on those."""
    settings = to_settings(flags)
    if not settings.has_trainer:  # with no update to take, SGLang quantises in its own way
        return flags, []
    flags = dict(flags)
    notes = []
    stored = stored_format(config)
    if stored:
        flags.setdefault("sglang_quantization", ["fp8"])
        if not settings.model.ref_load:
            notes.append(
                "The trainer starts from the FP8 weights, dequantised. "
                "To start from the bf16 release, give its Hugging Face folder as --ref-load."
            )
    if not has_fp8_rollouts(to_settings(flags)):
        return flags, notes

    default_block = stored.block if stored else largest_block(shape_of(config))
    block = flags.setdefault("rollout_fp8_block_size", default_block or FP8_BLOCK_SIZES[-1])
    notes.append(f"Each weight update is quantised to FP8, in blocks of {block} by {block}.")
    return flags, notes


def rollout_format(settings: Settings, config: Config) -> Fp8Format | None:
    """Return the format of the engines' weights, or None if the job does not quantise them."""
    if not has_fp8_rollouts(settings):
        return None
    fp8 = stored_format(config) or Fp8Format()
    return fp8.model_copy(update={"block": settings.engine.fp8_block})


def require_fp8_support(host: Host, version: str) -> None:
    if host.gpu and host.gpu.arch in ARCHS_WITHOUT_FP8:
        raise UsageError(f"{host.gpu.name} has no FP8. Use the model's bf16 weights for rollouts.")
    if not is_release(version, *HOOKED_RELEASES):
        raise UsageError(
            f"FP8 rollouts need SGLang {' or '.join(HOOKED_RELEASES)}, and this is {version}."
        )


def fp8_server_flags(
    flags: dict[str, list[str]], fp8: Fp8Format, version: str
) -> dict[str, list[str]]:
    """Return an engine's flags as FP8 rollouts need them."""
    # The engine's config.json says FP8. The flag would also quantise a separate draft model.
    flags = {name: words for name, words in flags.items() if name != "quantization"}
    if fp8.block != 128:  # the kernels of AITER and DeepGEMM take no other size
        flags = {"fp8_gemm_backend": ["triton"], "moe_runner_backend": ["triton"]} | flags
    if not has_update_sessions(version):
        flags["custom_weight_loader"] = [BEGIN_FP8_UPDATE, END_FP8_UPDATE]
    return flags


def _working_flags(shape: ModelShape, server: ServerFlags, block: int, flag: str) -> Iterator[str]:
    """Yield the nearest changes that give whole blocks. `flag` sets the engine's width."""
    if shape.experts and flag == "--rollout-num-gpus-per-engine":
        for ep in divisors(server.tp):
            with_ep = ServerFlags(server | {"ep_size": [str(ep)]})
            splits_experts = shape.experts.n_routed_experts % ep == 0
            if splits_experts and not partial_blocks(shape, with_ep, block):
                yield f"--sglang-ep-size {ep}"
                break
    for tp in reversed(divisors(server.tp)):
        holds_groups = tp % server.number("ep_size", 1) == 0 and tp % server.attention_dp == 0
        if holds_groups and not partial_blocks(shape, with_width(server, tp), block):
            yield f"{flag} {tp}"
            break
    for other_block in FP8_BLOCK_SIZES:
        if not partial_blocks(shape, server, other_block):
            yield f"--rollout-fp8-block-size {other_block}"


def _split_problems(shape: ModelShape, server: ServerFlags, block: int, flag: str) -> Iterator[str]:
    partial = partial_blocks(shape, server, block)
    if not partial:
        return
    name, width = next(iter(partial.items()))
    fixes = " or ".join(_working_flags(shape, server, block, flag)) or "bf16 rollouts"
    yield (
        f"FP8 weights come in blocks of {block}, and with {flag} {server.tp} the width of a rank's "
        f"{name} is {width:g}. Use {fixes}."
    )


def fp8_problems(settings: Settings, shape: ModelShape) -> Iterator[str]:
    """Yield what keeps the job's engines from running in FP8."""
    if not has_fp8_rollouts(settings):
        return
    block = settings.engine.fp8_block
    server = ServerFlags.of_job(settings)
    for name, values in USUAL_LOADING.items():
        if name in server and server.text(name) not in values:
            yield (
                f"FP8 engines quantise the weights in SGLang's usual loader, which "
                f"{option('sglang_' + name)} {server.text(name)} avoids. Drop the flag."
            )
    yield from _split_problems(shape, server, block, "--rollout-num-gpus-per-engine")
    eval_width = settings.evaluation.eval_num_gpus_per_engine
    if settings.evaluation.own_gpus and eval_width != server.tp:
        eval_server = with_width(ONE_GPU, eval_width)
        yield from _split_problems(shape, eval_server, block, "--eval-num-gpus-per-engine")
