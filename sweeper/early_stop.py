"""When a training has no hope of catching up with a finished one."""

from collections.abc import Sequence
from statistics import fmean

_FEWEST_STEPS = 4
_MARGIN = 0.1  # of the rival's loss


def is_hopeless(losses: Sequence[float], rival: Sequence[float]) -> bool:
    """Both curves are of the same examples in the same order, so they compare step by step.

    From a third of the way, a training is hopeless if it is well behind, and would still be at the
    end were the gap to go on closing as fast as it does now.
    """
    done, steps = len(losses), len(rival)
    if done < max(_FEWEST_STEPS, steps / 3) or done > steps * 0.8:
        return False
    span = max(2, done // 3)
    gaps = [ours - theirs for ours, theirs in zip(losses, rival, strict=False)]
    recent, earlier = fmean(gaps[-span:]), fmean(gaps[-2 * span : -span])
    closing = max(0.0, earlier - recent) / span
    return recent - closing * (steps - done) > _MARGIN * fmean(rival[done - span : done])
