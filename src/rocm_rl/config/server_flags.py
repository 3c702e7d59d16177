"""SGLang's flags. We read a few of them, and pass all of them on."""

import math
from collections.abc import Mapping

from pydantic import ByteSize, TypeAdapter, ValidationError

from rocm_rl.config.errors import UsageError
from rocm_rl.config.flags import option
from rocm_rl.config.settings import Settings
from rocm_rl.config.settings.engine import SGLANG_ALIASES

PREFILL_CHUNK = 16384  # SGLang's own choice on a GPU of 160 GB or more
FP32_NAMES = ("float32", "float")  # the values of --dtype that mean fp32
BYTE_SIZE = TypeAdapter(ByteSize)


class ServerFlags(dict[str, list[str]]):
    """The flags of an SGLang server: each name, with the words that follow it."""

    def __init__(self, flags: Mapping[str, list[str]]) -> None:
        super().__init__()
        for name, words in flags.items():
            self[SGLANG_ALIASES.get(name, name)] = words

    @classmethod
    def of_job(cls, settings: Settings) -> "ServerFlags":
        """Return the flags that a training job gives each of its engines."""
        tp_size = settings.resources.rollout_num_gpus_per_engine
        return cls(settings.engine.passthrough | {"tp_size": [str(tp_size)]})

    def text(self, name: str) -> str:
        """Return a flag's value, or an empty string if it was not given."""
        return " ".join(self.get(name, []))

    def number(self, name: str, default: int) -> int:
        """Return a flag's value, which must be a positive integer."""
        if name not in self:
            return default
        text = self.text(name)
        if not text.isdecimal() or int(text) == 0:
            raise UsageError(f"SGLang's {option(name)} takes a whole number above 0, not {text!r}.")
        return int(text)

    def fraction(self, default: float) -> float:
        """Return --mem-fraction-static."""
        if "mem_fraction_static" not in self:
            return default
        text = self.text("mem_fraction_static")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 < value <= 1:
            raise UsageError(f"--mem-fraction-static lies between 0 and 1, not {text!r}.")
        return value

    @property
    def tp(self) -> int:
        return self.number("tp_size", 1)

    @property
    def nodes(self) -> int:
        return self.number("nnodes", 1)

    @property
    def attention_dp(self) -> int:
        """Return into how many data-parallel groups attention splits the TP ranks."""
        return self.number("dp_size", 1) if "enable_dp_attention" in self else 1

    @property
    def gpus(self) -> int:
        """Return how many GPUs the server takes on one node."""
        replicas = 1 if "enable_dp_attention" in self else self.number("dp_size", 1)
        total = self.tp * self.number("pp_size", 1) * replicas
        return max(1, total // self.nodes)

    @property
    def prefill_chunk(self) -> int:
        """Return the tokens of one prefill pass that memory is planned for."""
        if self.text("chunked_prefill_size") == "-1":  # prefill is not chunked
            return PREFILL_CHUNK
        return self.number("chunked_prefill_size", PREFILL_CHUNK)

    @property
    def pool_limit(self) -> float:
        """Return --max-total-tokens. A value that is not a count is left for SGLang to refuse."""
        # SGLang's suffixes are those of a size in bytes, without the B: 64k, 1.5M, 128Ki.
        try:
            return float(BYTE_SIZE.validate_python(self.text("max_total_tokens") + "B"))
        except ValidationError:
            return math.inf

    def argv(self) -> list[str]:
        argv = []
        for name, words in self.items():
            argv += [option(name), *words]
        return argv
