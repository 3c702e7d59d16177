"""The parts of --fast-engine inside a real SGLang server, with transformers as the referee."""

import base64
import os
import pickle
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from rocm_rl.cluster import launches
from rocm_rl.config.server_flags import ServerFlags
from rocm_rl.config.sglang_versions import HOOKED, has_update_sessions
from rocm_rl.config.shape import read_config
from rocm_rl.engine.server import Server
from rocm_rl.engine.sglang import _completion
from rocm_rl.miniature.cache import ensure_miniature
from rocm_rl.miniature.shrink import shrink_config
from rocm_rl.plan.processes import small_server
from rocm_rl.rocm.host import target_host
from tests import jobs

PROMPTS = [[20, 21, 22], [30, 31, 32, 33, 34]]


def _entry(name, tensor):
    return SimpleNamespace(name=name, shape=tensor.shape, dtype=tensor.dtype, start_idx=0, end_idx=tensor.nbytes)


@pytest.mark.parametrize("version", HOOKED)
def test_they_serve_plain_requests_and_leave_the_others_to_sglang(version, tmp_path):
    model, log = ensure_miniature(shrink_config(read_config("Qwen/Qwen3-4B"))), tmp_path / "log"
    referee = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    _, flags, env = small_server(target_host("cpu"))
    flags = ServerFlags(flags | {"attention_backend": ["triton"], "skip_tokenizer_init": []}).argv()
    env |= {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(map(str, [jobs.sglang_source(version), jobs.ROOT]))}

    def responses(**sampling):
        """The tokens of each, and the referee's log-probs for every place."""
        body = {"sampling_params": {"max_new_tokens": 4, "ignore_eos": True, "temperature": 3, **sampling}}
        outputs = server.request("/generate", body | {"input_ids": PROMPTS, "return_logprob": True})
        for prompt, output in zip(PROMPTS, outputs, strict=True):
            assert "output_token_logprobs" not in output["meta_info"]
            tokens, log_probs = (completion := _completion(output["meta_info"])).tokens, completion.log_probs
            assert tokens == output["output_ids"]
            logits = referee(torch.tensor([[*prompt, *tokens]])).logits[0, len(prompt) - 1 : -1]
            yield tokens, log_probs, logits

    with launches.launch() as scratch, log.open("w") as file:
        server = Server("tests.kernels.interpreted_server", model, flags, scratch, env, file)
        server.wait_until_ready()
        for tokens, _, logits in responses(top_k=1):
            assert tokens == logits.argmax(-1).tolist()
        assert "called attend" in log.read_text() and "called sample" not in log.read_text()
        for tokens, log_probs, logits in responses():
            assert log_probs == pytest.approx((logits / 3).log_softmax(-1)[range(4), tokens].tolist(), abs=1e-3)
        assert "called sample" in log.read_text()
        [(greedy, *_), _] = responses(temperature=0, max_new_tokens=6)
        [(cut, *_), _] = responses(temperature=0, max_new_tokens=6, ignore_eos=False, stop_token_ids=[greedy[3]])
        assert len(greedy) == 6 and cut == greedy[: greedy.index(greedy[3]) + 1]
        body = {"input_ids": PROMPTS[1], "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
        scored = server.request("/generate", body | {"logprob_start_len": 0})["meta_info"]["input_token_logprobs"]
        assert [token for _, token, _ in scored] == PROMPTS[1]

        for _ in range(2):  # the same names in another buffer
            norm = referee.model.norm.weight.data.uniform_(0.5, 2)
            bucket = {
                "flattened_tensor": norm.clone().view(torch.uint8),
                "metadata": [_entry("model.norm.weight", norm)],
            }
            update = {"serialized_named_tensors": [base64.b64encode(pickle.dumps(bucket)).decode()]}
            for path in ("/begin_weight_update", "/update_weights_from_tensor", "/end_weight_update"):
                if "tensor" in path or has_update_sessions(version):
                    server.request(path, update | {"load_format": "flattened_bucket"} if "tensor" in path else {})
            for tokens, log_probs, logits in responses():
                assert log_probs == pytest.approx((logits / 3).log_softmax(-1)[range(4), tokens].tolist(), abs=1e-3)
