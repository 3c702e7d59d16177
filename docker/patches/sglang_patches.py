"""Fix bugs in SGLang's source. A patch is applied once, and only to text that it recognizes.

The catalogue names each patch beside the fault that it fixes. This file needs only the standard
library, so it also runs alone: `python3 sglang_patches.py [FILE_OR_FOLDER]`.

Never change a patched text: installed copies of SGLang hold it, and are recognized by it. A
backslash at the end of a line only wraps that line here, and is not part of the text.
"""

import importlib.metadata
import importlib.util
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

DEEPSEEK = "srt/models/deepseek_v2.py"
GLM = "srt/models/glm4_moe.py"
GLM_LITE = "srt/models/glm4_moe_lite.py"
EAGLE = "srt/speculative/eagle_utils.py"
EXPERT_LORA = "srt/lora/lora_moe_runners.py"
STREAMER = "srt/managers/scheduler_components/output_streamer.py"
RESULT_PROCESSOR = "srt/managers/scheduler_components/batch_result_processor.py"

FIXED_UPSTREAM = "sound"  # as plan.json and the catalogue's conditions spell it
STATES = ("unknown", "unpatched", "patched", FIXED_UPSTREAM)  # the worst first


@dataclass(frozen=True)
class Edit:
    """A change to one place in one file."""

    file: str
    replacements: dict[str, str]  # the text in each known release -> the patched text
    upstream_fix: str = ""  # text that only releases with a fix of their own have

    def state(self, source: str) -> str:
        if any(source.count(text) == 1 for text in self.replacements.values()):
            return "patched"
        if any(source.count(text) == 1 for text in self.replacements):
            return "unpatched"
        if self.upstream_fix and self.upstream_fix in source:
            return FIXED_UPSTREAM
        return "unknown"

    def apply(self, source: str) -> str:
        if self.state(source) != "unpatched":
            return source
        original = next(text for text in self.replacements if source.count(text) == 1)
        return source.replace(original, self.replacements[original])


def _replacing(old: str, new: str, within: list[str]) -> dict[str, str]:
    return {original: original.replace(old, new) for original in within}


# SGLang relabels any rope_scaling, and transformers 5 gives one to every model.
ROPE = """
        if rope_scaling:
            rope_scaling["rope_type"] = "deepseek_yarn"
"""
# The rest of the constructor treats any rope_scaling as yarn, so a plain one must become None.
ROPE_PATCHED = """
        if rope_scaling:  # rocm-rl: only a declared yarn is deepseek_yarn
            declared = rope_scaling.get("rope_type") or rope_scaling.get("type") or "default"
            if declared in ("yarn", "deepseek_yarn"):
                rope_scaling["rope_type"] = "deepseek_yarn"
            elif declared == "default":
                rope_scaling = None
"""

# On HIP, EAGLE verifies greedily. With the patch, a draft token is accepted only if it equals a
# token sampled from the target model, so every output token is a sample of the target.
VERIFY = """
    if sampling_info.is_all_greedy or _is_cpu or _is_npu or _is_hip or _is_xpu:
        target_predict = torch.argmax(next_token_logits, dim=-1)
"""
VERIFY_PATCHED = """
    if sampling_info.is_all_greedy or _is_cpu or _is_npu or _is_hip or _is_xpu:
        if _is_hip and not sampling_info.is_all_greedy:  \
# rocm-rl: verify against samples of the target

            def for_each_draft(values):
                return values.repeat_interleave(verify_input.draft_token_num, dim=0)

            probs = F.softmax(\
next_token_logits.float() / for_each_draft(sampling_info.temperatures), dim=-1)
            seeds = sampling_info.sampling_seed
            if (
                sampling_info.need_top_k_sampling
                or sampling_info.need_top_p_sampling
                or sampling_info.need_min_p_sampling
                or seeds is not None
            ):
                from sglang.srt.layers.sampler import top_k_top_p_min_p_sampling_from_probs_torch

                target_predict = top_k_top_p_min_p_sampling_from_probs_torch(
                    probs,
                    for_each_draft(sampling_info.top_ks),
                    for_each_draft(sampling_info.top_ps),
                    for_each_draft(sampling_info.min_ps),
                    sampling_info.need_min_p_sampling,
                    None if seeds is None else for_each_draft(seeds),
                    None if seeds is None else verify_input.positions,
                ).long()
            else:
                target_predict = torch.multinomial(probs, 1)
            tp_group = get_parallel().attn_tp_group if is_dp_attention_enabled() else get_tp_group()
            if tp_group.world_size > 1:
                tp_group.broadcast(target_predict, src=0)
        else:
            target_predict = torch.argmax(next_token_logits, dim=-1)
"""

# On HIP the ranks' drafts can differ. All ranks must still accept the same tokens, or their next
# collective hangs.
ACCEPTANCE = """
            topk=verify_input.tree_topk,
        )
    else:
"""
ACCEPTANCE_PATCHED = """
            topk=verify_input.tree_topk,
        )
        if _is_hip:  # rocm-rl: every rank accepts what the first one accepts
            tp_group = get_parallel().attn_tp_group if is_dp_attention_enabled() else get_tp_group()
            if tp_group.world_size > 1:
                for verdict in (predict, accept_index, num_correct_drafts):
                    tp_group.broadcast(verdict, src=0)
    else:
"""

# The kernel that sorts an adapter's tokens by expert does not compile on HIP. The base experts'
# sorting kernel does, so the patch runs it once for each adapter. It sets aside the rows whose
# expert is -1, and needs no synchronization with the host, so a graph can capture it.
ALIGNMENT = """
    use_naive = (
        cg is None
"""
ALIGNMENT_PATCHED = """
    if _is_hip:  # rocm-rl: moe_lora_align_kernel.cu needs CUDA's headers
        from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size \
import moe_align_block_size

        tokens = torch.arange(M, dtype=lora_info.seg_indptr.dtype, device=device)
        requests = torch.searchsorted(lora_info.seg_indptr, tokens, right=True) - 1
        adapters = torch.nn.functional.pad(lora_info.req_to_lora, (0, 1), value=-1)[requests]
        aligned = []
        for adapter in range(max_loras):
            own_experts = torch.where(adapters[:, None] == adapter, topk_ids, -1)
            aligned.append(\
moe_align_block_size(own_experts, block_size_m, int(lora_info.num_experts)))
        rows, experts, counts = zip(*aligned)
        lora_ids = torch.arange(max_loras, dtype=torch.int32, device=device)
        return torch.stack(rows), torch.stack(experts), torch.cat(counts), lora_ids

    use_naive = (
        cg is None
"""
PORTED_ALIGNMENT = "use_naive = _is_xpu or ("  # only in releases whose kernel compiles on HIP

# The models apply the routed scaling factor a second time on HIP. Triton's MoE kernel has applied
# it already, as on CUDA. With AITER, its top-k has.
SCALE = "            final_hidden_states *= self.routed_scaling_factor\n"
GLM_SCALE = _replacing(
    old="not _is_cuda",
    new="not _is_cuda and (_use_aiter or not _is_hip)",
    within=[
        f"\n        if not _is_cuda and not _use_aiter:\n{SCALE}",
        f"\n        if not _is_cuda and not _is_xpu and not _use_aiter:\n{SCALE}",
        f"\n        if not _is_cuda and not self.routed_scaling_fused_in_topk:\n{SCALE}",
    ],
)
MODEL_IMPORT = "\nfrom sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA\n"
HIP_IMPORT = "\nfrom sglang.srt.models.deepseek_common.utils import _is_hip  # rocm-rl"


def _deepseek_scale(*other_platform_tests: str) -> Edit:
    """Return the edit of a condition in deepseek_v2.py, which has one test on each line."""
    next_line = "\n            "
    aiter_tests = (
        "and not _use_aiter",  # 0.5.17
        "and not (_use_aiter and self.routed_scaling_factor_fused_in_topk)",  # 1.0.1
    )
    originals = [
        next_line.join(["", "not _is_cuda", *other_platform_tests, aiter_test, "or isinstance("])
        for aiter_test in aiter_tests
    ]
    hip_test = "and (_use_aiter or not _is_hip)  # rocm-rl: the kernel has scaled them"
    new = f"not _is_cuda{next_line}{hip_test}"
    return Edit(DEEPSEEK, _replacing(old="not _is_cuda", new=new, within=originals))


# The router caches an fp32 copy of its weight. Dropping the copy after a weight update would not
# work, since captured graphs hold its address. So the weight itself becomes fp32.
ROUTER_WEIGHT = """
        self.weight = nn.Parameter(
            torch.empty((config.n_routed_experts, config.hidden_size))
        )
"""
ROUTER_WEIGHT_PATCHED = """
        self.weight = nn.Parameter(
            torch.empty((config.n_routed_experts, config.hidden_size), dtype=torch.float32)
        )
"""
ROUTER_FORWARD = """
        if self._weight_fp32 is None:
            self._weight_fp32 = self.weight.data.to(torch.float32)
        logits = F.linear(hidden_states.to(torch.float32), self._weight_fp32, None)
"""
ROUTER_FORWARD_PATCHED = """
        logits = F.linear(hidden_states.to(torch.float32), self.weight, None)  \
# rocm-rl: no cached copy
"""
FP32_ROUTER = "(config.n_routed_experts, config.hidden_size), dtype=torch.float32"

# A request that was retracted before its first token is reported with no tokens. SGLang counts one
# log-prob as sent all the same, so the first token's is never sent.
LOG_PROBS_SENT = """
                logprob_end = max(len(output_ids_), 1)
"""
LOG_PROBS_SENT_PATCHED = """
                # rocm-rl: a retracted request may have no log-prob yet.
                logprob_end = max(len(output_ids_), 0 if req.is_retracted else 1)
"""

# The scheduler tests a length that the next step may have advanced already. With a prefill between
# two steps it sees the same boundary twice, and swaps back to the slot of the older snapshot.
STATE_BOUNDARY = """
            if req.kv_committed_len % interval == 0:
                return True, req.kv_committed_len
"""
STATE_BOUNDARY_PATCHED = """
            # rocm-rl: under overlap, two steps' results can see the same length.
            is_new = req.kv_committed_len != req.mamba_last_track_seqlen
            if is_new and req.kv_committed_len % interval == 0:
                return True, req.kv_committed_len
"""

PATCHES = {
    "sglang_rope": [Edit(DEEPSEEK, {ROPE: ROPE_PATCHED})],
    "sglang_eagle": [
        Edit(
            EAGLE,
            {VERIFY: VERIFY_PATCHED},
            upstream_fix="(is_hip and not use_rejection_sampling)",
        )
    ],
    "sglang_eagle_ranks": [
        Edit(
            EAGLE,
            {ACCEPTANCE: ACCEPTANCE_PATCHED},
            upstream_fix="per-rank draft tokens can differ",
        )
    ],
    "sglang_expert_lora": [
        Edit(EXPERT_LORA, {ALIGNMENT: ALIGNMENT_PATCHED}, upstream_fix=PORTED_ALIGNMENT)
    ],
    "sglang_expert_scale": [
        Edit(GLM_LITE, {MODEL_IMPORT: HIP_IMPORT + MODEL_IMPORT}),
        Edit(GLM_LITE, GLM_SCALE),
        Edit(GLM, GLM_SCALE),
        _deepseek_scale("and not _is_musa"),
        _deepseek_scale("and not _is_musa", "and not _is_xpu"),
    ],
    "sglang_router": [
        Edit(GLM_LITE, {ROUTER_WEIGHT: ROUTER_WEIGHT_PATCHED}, upstream_fix=FP32_ROUTER),
        Edit(GLM_LITE, {ROUTER_FORWARD: ROUTER_FORWARD_PATCHED}, upstream_fix=FP32_ROUTER),
        Edit(GLM, {ROUTER_WEIGHT: ROUTER_WEIGHT_PATCHED}, upstream_fix=FP32_ROUTER),
        Edit(GLM, {ROUTER_FORWARD: ROUTER_FORWARD_PATCHED}, upstream_fix=FP32_ROUTER),
    ],
    "sglang_first_log_prob": [
        Edit(
            STREAMER,
            {LOG_PROBS_SENT: LOG_PROBS_SENT_PATCHED},
            upstream_fix="len(output_ids_) if req.is_retracted else",
        )
    ],
    "sglang_state_cache": [
        Edit(
            RESULT_PROCESSOR,
            {STATE_BOUNDARY: STATE_BOUNDARY_PATCHED},
            upstream_fix="batch.mamba_decode_batch_idx_cpu",
        )
    ],
}


class PatchResult(NamedTuple):
    """What happened when one patch was applied to one file."""

    message: str
    is_fixed: bool


def files_of(patch: str) -> list[str]:
    """Return the files that a patch edits, relative to the `sglang` package."""
    return list(dict.fromkeys(edit.file for edit in PATCHES[patch]))


def _edits(patch: str, file: str) -> list[Edit]:
    return [edit for edit in PATCHES[patch] if edit.file == file]


def state_in(patch: str, file: str, source: str) -> str:
    """Return the worst state of the patch's edits in one file's source."""
    edit_states = [edit.state(source) for edit in _edits(patch, file)]
    return min(edit_states, key=STATES.index)


def patched(patch: str, file: str, source: str) -> str:
    """Return the patched source. It is unchanged if any of the patch's places is not recognized."""
    if file not in files_of(patch) or state_in(patch, file, source) != "unpatched":
        return source
    for edit in _edits(patch, file):
        source = edit.apply(source)
    return source


def installed() -> Path | None:
    """Return the folder of the installed `sglang` package."""
    spec = importlib.util.find_spec("sglang")
    if not spec or not spec.origin:
        return None
    return Path(spec.origin).parent


def _read_source(path: Path) -> str:
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def _state_in_package(patch: str, package: Path) -> str:
    file_states = [state_in(patch, file, _read_source(package / file)) for file in files_of(patch)]
    return min(file_states, key=STATES.index)


def states(package: Path) -> dict[str, str]:
    """Return each patch's state in an `sglang` folder, which is the worst of its files' states."""
    return {patch: _state_in_package(patch, package) for patch in PATCHES}


def _patch_file(patch: str, file: str, path: Path) -> PatchResult:
    """Apply the edits that `patch` has for `file` to the file at `path`."""
    path = path.resolve()
    source = _read_source(path)
    state = state_in(patch, file, source)
    if state == "unknown":
        problem = "does not hold the lines that this patch knows, so they were left as they are"
        return PatchResult(f"{patch}: {path} {problem}.", is_fixed=False)
    if state == FIXED_UPSTREAM:
        return PatchResult(f"{patch}: {path} has a fix of its own.", is_fixed=True)
    if state == "patched":
        return PatchResult(f"{patch}: {path} is already patched.", is_fixed=True)

    # This file runs alone, so it cannot use config.files.write_atomically.
    draft = path.with_suffix(".patched")
    draft.write_text(patched(patch, file, source), encoding="utf-8")
    shutil.copymode(path, draft)
    draft.replace(path)
    return PatchResult(f"{patch}: Patched {path}.", is_fixed=True)


def _patches_for(package: Path) -> list[str]:
    """Return the patches that fit the package's release. Before 0.5.17, only the rope's does."""
    distributions = importlib.metadata.distributions(name="sglang", path=[str(package.parent)])
    distribution = next(iter(distributions), None)
    if distribution is not None:
        numbers = re.findall(r"\d+", distribution.version)
        release = tuple(map(int, numbers[:3]))
        if (0, 1) < release < (0, 5, 17):
            return ["sglang_rope"]
    return list(PATCHES)


def _patch_single_file(path: Path) -> Iterator[PatchResult]:
    """Patch a file by its name. A name that we do not know stands for deepseek_v2.py."""
    files_by_name = {Path(file).name: file for patch in PATCHES for file in files_of(patch)}
    file = files_by_name.get(path.name, DEEPSEEK)
    for patch in PATCHES:
        if file not in files_of(patch):
            continue
        # Of deepseek_v2.py's patches, only the rope's must fit every release.
        is_optional = file == DEEPSEEK and patch != "sglang_rope"
        if is_optional and state_in(patch, file, _read_source(path)) == "unknown":
            continue
        yield _patch_file(patch, file, path)


def apply(path: Path | None = None) -> Iterator[PatchResult]:
    """Patch one file, or a package's folder. The default is the installed package."""
    path = path or installed()
    if not path:
        raise ValueError("SGLang is not installed. Name the folder of its package.")
    if not path.exists():
        raise ValueError(f"{path} does not exist.")
    if path.is_file():
        yield from _patch_single_file(path)
        return
    for patch in _patches_for(path):
        for file in files_of(patch):
            yield _patch_file(patch, file, path / file)


def main(path: Path | None = None) -> int:
    """Apply the patches, print what happened, and return the exit status."""
    status = 0
    try:
        for result in apply(path):
            if result.is_fixed:
                print(result.message)
            else:
                print(f"error: {result.message}", file=sys.stderr)
                status = 1
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return status


if __name__ == "__main__":
    target = Path(sys.argv[1]) if len(sys.argv) > 1 else None
    sys.exit(main(target))
