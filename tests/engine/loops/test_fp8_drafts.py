"""A weight update converts a draft's FP8 layers again only if it also sends them."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rocm_rl.engine.compat import fp8_loading, fp8_updates
from rocm_rl.models.fp8 import Fp8Format

TARGET_LAYER = "model.layers.0.mlp.up_proj.weight"
MTP_LAYER = "model.layers.1.mlp.up_proj.weight"
EAGLE3_LAYER = "midlayer.mlp.up_proj.weight"


@pytest.fixture
def load():
    """Return a function that loads a layer as SGLang does on gfx942, which doubles its scales."""

    class Loader:
        def _get_all_weights(self, model_config, model):
            return [(name, torch.full((128, 128), 448.0)) for name in model_config.names]

    class Method:
        block_quant = True

        def process_weights_after_loading(self, layer):
            layer.scales = nn.Parameter(2 * layer.scales, requires_grad=False)

    fp8_loading._quantize_while_loading(SimpleNamespace(DefaultModelLoader=Loader))
    fp8_updates._convert_once(Method)

    def load(names, is_draft):
        layer = nn.Module()
        layer.scales = nn.Parameter(torch.zeros(1, 1), requires_grad=False)
        layer.quant_method = Method()
        layer.load_weights = None
        config = SimpleNamespace(
            names=names,
            is_draft_model=is_draft,
            dtype=torch.float32,
            hf_config=SimpleNamespace(to_dict=lambda: Fp8Format().added_to({})),
        )
        *_, (_, scales) = Loader()._get_all_weights(config, layer)
        layer.scales.copy_(scales)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    return load


@pytest.mark.parametrize(("name", "is_sent"), [(MTP_LAYER, True), (EAGLE3_LAYER, False)])
def test_a_drafts_scales_are_doubled_once(load, name, is_sent):
    load([TARGET_LAYER, MTP_LAYER], is_draft=False)
    draft = load([name], is_draft=True)
    assert draft.scales.item() == 2

    fp8_updates.begin_update(draft, [])
    if is_sent:
        draft.scales.fill_(1)
    fp8_updates.end_update(draft, [])
    assert draft.scales.item() == 2
