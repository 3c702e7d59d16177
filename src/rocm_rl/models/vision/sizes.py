"""The sizes of a vision tower, for the plan's memory and forecast. Any tower counts as a ViT."""

from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt


class TowerShape(BaseModel):
    model_config = ConfigDict(frozen=True)

    layers: PositiveInt
    hidden: PositiveInt
    ffn: PositiveInt
    patch_size: PositiveInt
    patches_per_token: PositiveInt

    @property
    def pixels_per_token(self) -> int:
        return self.patch_size**2 * self.patches_per_token

    def parameters(self, text_hidden: int) -> int:
        """Return the weights of the blocks, and of a projector of two layers."""
        block = 4 * self.hidden**2 + 2 * self.hidden * self.ffn
        merged = self.hidden * self.patches_per_token
        projector = min(merged, text_hidden) * (merged + text_hidden)
        return self.layers * block + projector

    def multiply_adds(self, tokens: float, text_hidden: int) -> float:
        """Return the multiply-adds of a forward pass over one image of so many tokens."""
        patches = tokens * self.patches_per_token
        attention = 2 * self.layers * self.hidden * patches
        return patches * (self.parameters(text_hidden) + attention)

    def activations(self, tokens: float, is_trained: bool) -> float:
        """Return the most values that exist at once. A trained tower keeps each block's input."""
        pixels = 12 * self.patch_size**2  # three colours in two frames, in fp32
        one_block = 8 * self.hidden + 2 * self.ffn
        if is_trained:
            one_block = 2 * one_block + self.layers * self.hidden
        return tokens * self.patches_per_token * (pixels + one_block)


def tower_shape_of(config: dict[str, Any]) -> TowerShape | None:
    """Return the tower's sizes. Those that the config leaves out are taken to be ViT-L's."""
    vision = config.get("vision_config")
    if not vision:
        return None
    vision = {"scale_factor": config.get("scale_factor")} | vision  # Idefics has it at the top

    def size(default: int, *keys: str) -> int:
        values = [vision.get(key) for key in keys]
        return next((value for value in values if isinstance(value, int) and value > 0), default)

    return TowerShape(
        layers=size(24, "depth", "num_hidden_layers"),
        hidden=size(1024, "hidden_size"),
        ffn=size(4096, "intermediate_size"),
        patch_size=size(16, "patch_size"),
        patches_per_token=size(1, "spatial_merge_size", "scale_factor") ** 2,
    )
