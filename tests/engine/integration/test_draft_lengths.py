"""SGLang's own chooser, on our table of draft lengths."""

import pytest

from rocm_rl.plan.draft_lengths import TABLE


@pytest.mark.parametrize(
    ("batch_size", "accepted", "length"),
    [(1, 2, 3), (31, 2, 3), (32, 1, 1), (512, 1, 1), (1, 0, 1)],
)
def test_the_draft_is_short_in_a_large_batch_or_when_it_is_rejected(batch_size, accepted, length):
    from sglang.srt.speculative.adaptive_spec_params import AdaptiveSpeculativeParams

    chooser = AdaptiveSpeculativeParams(initial_steps=3, cfg_path=str(TABLE))
    for _ in range(100):
        chooser.on_verify_complete([accepted] * batch_size, batch_size)
    assert chooser.get_steps_for_batch(batch_size) == length
