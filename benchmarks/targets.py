"""How fast each kind of work should be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

MET, MISSED, NOT_RUN = "met", "missed", "not run"


@dataclass(frozen=True, eq=False)
class Target:
    work: str
    limits: Mapping[str, float]  # The most that our time may be, as a multiple of a rival's.
    is_either: bool = False  # Whether one limit is enough.

    def __str__(self) -> str:
        limits = (f"{most:.2f}× {rival}" for rival, most in self.limits.items())
        return "time within " + (" or " if self.is_either else " and ").join(limits)

    def verdict(self, times: Mapping[str, float]) -> str:
        verdicts = {
            verdict(times["ours"] <= most * times[rival]) if rival in times else NOT_RUN
            for rival, most in self.limits.items()
        }
        precedence = (MET, NOT_RUN, MISSED) if self.is_either else (MISSED, NOT_RUN, MET)
        return min(verdicts, key=precedence.index)

    def excess(self, times: Mapping[str, float]) -> float:
        """Our time, as a multiple of what the target allows."""
        ratios = (times["ours"] / (most * times[rival]) for rival, most in self.limits.items())
        return min(ratios) if self.is_either else max(ratios)


def verdict(is_met: bool) -> str:
    return MET if is_met else MISSED


def tally(work: str, target: object, verdicts: Mapping[str, str], names: bool = True) -> list[str]:
    """A line of a scorecard, from the verdicts on its rows. It `names` those that miss."""
    missed = [label for label, judged in verdicts.items() if judged == MISSED]
    met = list(verdicts.values()).count(MET)
    overall = MISSED if missed else MET if verdicts and met == len(verdicts) else NOT_RUN
    listed = "; not " + ", ".join(missed) if missed and names else ""
    return [work, str(target), f"{met} of {len(verdicts)} rows{listed}", overall]


CAUSAL = Target("Causal flash attention", {"torch": 1 / 2})
NOT_CAUSAL = Target("Flash attention, not causal", {"torch": 1 / 1.5})
SERVING = Target("Paged decoding, prefill, experts, delta rule", {"torch": 1 / 1.5})
STREAMING = Target(
    "Element-wise, norms, softmax, RoPE, cross entropy", {"copy": 1.5, "torch.compile": 1}, True
)
PRODUCT = Target("Products", {"jax.numpy": 1.1, "torch": 1.1})
TIK = Target("TIK softmax, reduce_sum, gather, transpose, matmul", {"jax.numpy": 1.3})
TIK_TOP_K = Target("TIK top_k", {"jax.numpy": 1})
ANY_ROW = [Target("Any row", {rival: 1.1}) for rival in ("torch", "torch.compile", "xla")]
MEAN_SPEEDS = {"torch": 2.0, "torch.compile": 1.75}
FIRST_CALL_SECONDS = 1.0
LARGE_CACHE_SLOWDOWN = 2.0
TWO_THREAD_SPEED = 1.8
SLOWEST_OP, MEAN_OP_SPEED, SMALL_CALL_SECONDS = 1.1, 2, 30e-6

LARGE_PRODUCT = Target("Large products", {"peak": 1 / 0.8, "torch": 1})
THIN_PRODUCT = Target("Products of 1 to 64 rows", {"limit": 1.2})
FUSED_BLOCK = Target("A transformer block's fused kernels", {"torch": 1 / 1.5})

H100_STREAMING = Target("Element-wise, on an H100", {"copy": 1 / 0.9})
H100_REDUCING = Target("Softmax and norms, on an H100", {"jax.numpy": 1})
H100_PRODUCT = Target("fp16 matmul, on an H100", {"jax.numpy": 1.3})
H100_ATTENDING = Target("Flash attention, on an H100", {"cuDNN": 1.5})
