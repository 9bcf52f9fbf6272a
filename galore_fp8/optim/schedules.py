"""Learning-rate schedules as pure functions of the step, so a resumed run needs no scheduler state."""

import math

SCHEDULES = ("cosine", "constant", "wsd")


def lr_factor(
    kind: str, step: int, total: int, *, warmup: float = 0.1, final: float = 0.1, decay: float = 0.2
) -> float:
    """What the peak learning rate is multiplied by at `step`, of 1 to `total`.

    Every schedule starts with a linear warm-up. Steps past `total` keep the last value.

    Args:
        kind: "cosine", "constant", or "wsd" (warm-up, stable, then a linear decay).
        warmup: The share of `total` spent warming up.
        final: The factor at the last step, for "cosine" and "wsd".
        decay: The share of `total` that "wsd" spends decaying. The warm-up wins where the two overlap.
    """
    if kind not in SCHEDULES:
        raise ValueError(f"unknown schedule {kind!r}; choose from {', '.join(SCHEDULES)}")
    if step < 1 or total < 1:
        raise ValueError(f"step and total count from 1, got step={step}, total={total}")
    for name, share in (("warmup", warmup), ("final", final), ("decay", decay)):
        if not 0 <= share <= 1:
            raise ValueError(f"{name} must be a fraction from 0 to 1, got {share}")

    step = min(step, total)
    warmup_steps = round(warmup * total)
    if step <= warmup_steps:
        return step / warmup_steps
    peak_until = warmup_steps if kind == "cosine" else max(warmup_steps, total - round(decay * total))
    if kind == "constant" or step <= peak_until:
        return 1.0
    progress = (step - peak_until) / (total - peak_until)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if kind == "cosine" else 1 - progress
    return final + (1 - final) * remaining
