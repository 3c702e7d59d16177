"""MiMo: Qwen2 with an MTP layer."""

from rocm_rl.trainer.families import llama
from rocm_rl.trainer.mapping import Rule, rename, swap_column_halves


class Family(llama.Family):
    zeroes_first_mtp_embedding = True  # as the engine's draft model does

    def mtp_prefix(self) -> str:
        return "model.mtp_layers.0."

    def mtp_rules(self) -> list[Rule]:
        norms = {"enorm": "token_layernorm", "hnorm": "hidden_layernorm", "final_layernorm": "final_layernorm"}
        # MiMo projects (hidden, embedding); Megatron projects (embedding, hidden).
        projection = Rule(("eh_proj.weight",), ("input_proj.weight",), swap_column_halves, swap_column_halves)
        return [projection, *rename({f"{key}.weight": f"{name}.weight" for key, name in norms.items()})]
