"""Keep SGLang 0.5.17 from failing a batch that it has not yet sent to its scheduler in full.

That takes a while if the batch has images. SGLang sends each request before it reads the next
one's images, and meanwhile two things can fail the whole batch. 1.0.1 has neither fault.

- An earlier request ends. SGLang drops its state, and looks it up only after sending the last one.
- An abort arrives. SGLang answers with an error, and not with the tokens so far.
"""

import importlib.metadata
import sys
from typing import Any

from rocm_rl.cluster.compat import import_hooks
from rocm_rl.rocm.sglang_versions import is_release

MANAGER_MODULE = "sglang.srt.managers.tokenizer_manager"

# The body of a generator runs only when its first item is asked for.
LATE_LOOKUP = '''
    async def _wait_one_response(
        self,
        obj: Union[GenerateReqInput, EmbeddingReqInput],
        request: Optional[fastapi.Request] = None,
    ):
        """Wait for the response of one request."""
        state = self.rid_to_state[obj.rid]
'''
EARLY_LOOKUP = """
    def _wait_one_response(self, obj, request=None):
        return self._wait_for_state(self.rid_to_state[obj.rid], obj, request)

    async def _wait_for_state(self, state, obj, request):
"""


def _look_up_state_early(source: str) -> str:
    return source.replace(LATE_LOOKUP, EARLY_LOOKUP)


def _send_aborted_requests(module: Any) -> None:
    """Let an unsent request miss the abort. The pool aborts again until the engine is idle."""
    module.TokenizerManager._raise_if_logical_rid_aborted = lambda manager, request_id: None


def install() -> None:
    """Patch a rollout engine. A server with a tokenizer is left as it is."""
    is_rollout_engine = "--skip-tokenizer-init" in sys.argv
    if is_rollout_engine and is_release(importlib.metadata.version("sglang"), "0.5.17"):
        import_hooks.edit_source(MANAGER_MODULE, _look_up_state_early)
        import_hooks.after_import(MANAGER_MODULE, _send_aborted_requests)
