"""The arithmetic of `SamplesPerInsert`."""

import math
from dataclasses import dataclass

from replaysvc.policies import SamplesPerInsert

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
        earning = math.floor((self.settings.slack - self.balance) / self.settings.ratio + _ROUNDING)
        return max(0, self.settings.min_steps - inserted) + max(0, earning)

    def shortfall(self, inserted: int, cost: int) -> int:
        """The steps that must be added before `cost` steps may be sampled."""
        earning = math.ceil((cost - self.settings.slack - self.balance) / self.settings.ratio - _ROUNDING)
        return max(0, self.settings.min_steps - inserted) + max(0, earning)
