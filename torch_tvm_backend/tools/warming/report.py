"""What a warm-up achieved."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """The times are sums over the ops that were timed, each alone. They are not the model's latency."""

    ops: int
    searched: int  # ops whose likely candidates have all been tried
    trials: int
    seconds: float
    before_us: float
    after_us: float
    failures: tuple[str, ...] = ()  # candidates that crashed, hung, faulted or were wrong
    complete: bool = True  # False if the budget ended before every input was seen

    @property
    def speedup(self) -> float:
        return self.before_us / self.after_us if self.after_us else 1.0

    def __str__(self) -> str:
        lines = [f"dropped {failure}" for failure in self.failures]
        lines.append(f"{self.trials} trials in {self.seconds:.0f} s; {self.searched} of {self.ops} fused ops searched")
        if self.after_us:
            lines.append(
                f"time in those timed: {self.before_us:.1f} us to {self.after_us:.1f} us ({self.speedup:.2f}x)"
            )
        if self.searched < self.ops or not self.complete:
            lines.append("the budget ended early; run it again to go on from here")
        return "\n".join(lines)
