"""Turn a micro-batch into the keyword arguments of the model's trunk."""

from typing import Any

from rocm_rl.trainer.microbatch import MicroBatch


def model_inputs(model: Any, batch: MicroBatch) -> dict[str, Any]:
    """Return the arguments for transformers' `model`. Every forward pass gets them from here.

    A packed batch is one row, whose positions restart with each record. Otherwise each record has
    a row that is padded at its end, where causal layers cannot see it, so no mask is needed.
    A record's last token is only a target, and is not among the inputs.
    """
    return {"input_ids": batch.input_ids, "position_ids": batch.positions, "use_cache": False}
