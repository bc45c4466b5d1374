"""When a training has no hope of catching up with a finished one."""

from collections.abc import Sequence
from statistics import fmean

_FEWEST_STEPS = 4
_JUDGED_FROM, _JUDGED_UNTIL = 1 / 3, 0.8  # of the steps. After that, stopping saves little.
_MARGIN = 0.1  # of the rival's loss


def is_hopeless(losses: Sequence[float], rival: Sequence[float]) -> bool:
    """Both curves are of the same examples in the same order, so they compare step by step.

    The gap between them is taken over the latest third of the steps done, and over the third
    before. Suppose that it goes on closing at that rate. The training is hopeless if it would then
    still end more than `_MARGIN` behind.
    """
    done, steps = len(losses), len(rival)
    if done < max(_FEWEST_STEPS, steps * _JUDGED_FROM) or done > steps * _JUDGED_UNTIL:
        return False
    span = max(2, done // 3)
    gaps = [ours - theirs for ours, theirs in zip(losses, rival, strict=False)]
    recent, earlier = fmean(gaps[-span:]), fmean(gaps[-2 * span : -span])
    closing = max(0.0, earlier - recent) / span
    return recent - closing * (steps - done) > _MARGIN * fmean(rival[done - span : done])
