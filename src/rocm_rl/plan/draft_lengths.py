"""Let an MTP draft get shorter as the batch grows, by SGLang's --speculative-adaptive.

A long draft saves time while a step is bound by memory traffic, and costs time once it is bound by
arithmetic. `draft_lengths.json` is a table in SGLang's format. Each key is a batch size, and lists
the lengths that are allowed from that size on. SGLang chooses among them by the acceptance rate.

We do not use SGLang's own table, which also has the lengths 0 and 7. The length 0 raises an error
in the rejection sampling that 1.0.1 uses on ROCm. And each length needs its own graphs and buffers.

At the length 1, the MTP layer runs outside a graph on 0.5.17, and with AITER's attention on either
release. The model's own verifying pass stays in its graph.
"""

import json
from pathlib import Path

from rocm_rl.config.flags import Flags
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.settings import Settings
from rocm_rl.models.blocks import blocks_of
from rocm_rl.models.shape import ModelShape
from rocm_rl.rocm.host import Host
from rocm_rl.rocm.sglang_versions import HOOKED_RELEASES, is_release

TABLE = Path(__file__).with_suffix(".json")
SGLANG_LENGTHS = [0, 1, 3, 5, 7]  # those of 1.0.1's own table, which include those of 0.5.17's
MTP_ALGORITHMS = ("EAGLE", "NEXTN")
# With one of these flags, the user has chosen the draft, or SGLang cannot change its length.
FIXED_LENGTH_FLAGS = (
    "speculative_num_steps",
    "speculative_num_draft_tokens",
    "speculative_eagle_topk",
    "speculative_adaptive",
    "speculative_adaptive_config",
    "speculative_draft_model_path",
    "enable_dp_attention",
    "enable_multi_layer_eagle",
    "enable_two_batch_overlap",
    "enable_pdmux",
)


def _lengths_in(table: Path) -> list[int]:
    entries = json.loads(table.read_bytes())
    lengths: set[int] = set()
    for batch_size, entry in entries.items():
        if batch_size.isdigit():  # other keys tune the choice
            lengths.update(map(int, entry["candidate_steps"]))
    return sorted(lengths)


def adaptive_lengths(server: ServerFlags) -> list[int]:
    """Return the draft lengths between which a server switches, the shortest first."""
    if "speculative_algorithm" not in server or "speculative_adaptive" not in server:
        return []
    try:
        return _lengths_in(Path(server.text("speculative_adaptive_config"))) or SGLANG_LENGTHS
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return SGLANG_LENGTHS  # there is no table, or SGLang will say what is wrong with it


def longest_by_batch_size(server: ServerFlags) -> dict[int, int]:
    """Return the longest draft from each batch size on, if the server adapts by our table."""
    if not adaptive_lengths(server) or server.text("speculative_adaptive_config") != str(TABLE):
        return {}
    entries = json.loads(TABLE.read_bytes())
    return {int(size): max(entry["candidate_steps"]) for size, entry in entries.items()}


def _can_adapt(settings: Settings, shape: ModelShape, host: Host) -> bool:
    if not (host.gpu and settings.has_engines and settings.engine.engine == "sglang"):
        return False
    if not is_release(host.stack["sglang"], *HOOKED_RELEASES):
        return False
    if settings.sends_adapter or settings.engine.is_deterministic:
        return False
    # Recurrent layers and routing replay keep data for each drafted token. Neither has been tested
    # across a change of length.
    has_recurrent_state = blocks_of(shape).has_recurrent_state
    return not (has_recurrent_state or settings.algorithm.use_rollout_routing_replay)


def draft_length_flags(settings: Settings, shape: ModelShape, host: Host) -> Flags:
    """Return the flags that adapt the draft's length, if the user has left that length open."""
    server = ServerFlags.of_job(settings)
    drafts_by_mtp = server.text("speculative_algorithm").upper() in MTP_ALGORITHMS
    is_fixed = any(name in server for name in FIXED_LENGTH_FLAGS)
    if not drafts_by_mtp or is_fixed or not _can_adapt(settings, shape, host):
        return {}
    # The server starts at the longest, because SGLang 0.5.17 sizes its logits by the first length.
    longest = _lengths_in(TABLE)[-1]
    return {
        "sglang_speculative_adaptive": [],
        "sglang_speculative_adaptive_config": [str(TABLE)],
        "sglang_speculative_num_steps": [str(longest)],
        "sglang_speculative_eagle_topk": ["1"],
        "sglang_speculative_num_draft_tokens": [str(longest + 1)],
    }
