"""The arithmetic of `SamplesPerInsert`."""

import math
from dataclasses import dataclass

from replaysvc.core.policies import SamplesPerInsert
from replaysvc.core.shares import share_of

_ROUNDING = 1e-6


@dataclass
class RateLimiter:
    """`balance` is the sampled steps that inserts have earned and learners have not yet drawn."""

    settings: SamplesPerInsert
    balance: float = 0.0

    def credit_for(self, inserted: int, steps: int) -> float:
        """What `steps` more earn after `inserted`. The first `min_steps` earn nothing."""
        return self.settings.ratio * max(0, min(steps, inserted + steps - self.settings.min_steps))

    def room(self, inserted: int) -> int:
        """The steps that writers may add before they are too far ahead."""
        earning = math.floor((slack_of(self.settings) - self.balance) / self.settings.ratio + _ROUNDING)
        return max(0, self.settings.min_steps - inserted) + max(0, earning)

    def shortfall(self, inserted: int, cost: int) -> int:
        """The steps that must be added before `cost` steps may be sampled."""
        earning = math.ceil((cost - slack_of(self.settings) - self.balance) / self.settings.ratio - _ROUNDING)
        return max(0, self.settings.min_steps - inserted) + max(0, earning)


def batches_ahead(limiter: SamplesPerInsert, cost: int) -> int:
    """A batch drawn ahead is charged before it is used, so it must fit well within the slack."""
    return min(1, int(slack_of(limiter) // (4 * cost)))


def queue_limit(room: int) -> int:
    """The steps that a paced writer may queue. Few, so that its actor keeps pace too."""
    return min(max(8, room // 4), 1 << 20)


def slack_of(limiter: SamplesPerInsert) -> float:
    return 100 * limiter.ratio if limiter.tolerance is None else limiter.tolerance


def limiter_share(limiter: SamplesPerInsert, shards: int) -> SamplesPerInsert:
    return SamplesPerInsert(limiter.ratio, share_of(limiter.min_steps, shards), slack_of(limiter) / shards)
