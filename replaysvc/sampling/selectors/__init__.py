"""Each of these implements `protocol.WindowSelector` for one kind of `core.policies.Selector`."""

from collections.abc import Callable
from typing import Any

from replaysvc.core.policies import Selector
from replaysvc.sampling.selectors.fifo import FifoSelector
from replaysvc.sampling.selectors.mixture import MixtureSelector
from replaysvc.sampling.selectors.prioritized import PrioritizedSelector
from replaysvc.sampling.selectors.protocol import WindowSelector
from replaysvc.sampling.selectors.recency import RecencySelector
from replaysvc.sampling.selectors.uniform import UniformSelector
from replaysvc.sampling.valid import ValidWindows

_BY_KIND: dict[str, Callable[[Any, ValidWindows], WindowSelector]] = {
    "uniform": UniformSelector,
    "prioritized": PrioritizedSelector,
    # The reservoir exists to be blind to age, so there Recency is uniform.
    "recency": lambda options, valid: (UniformSelector if valid.shape.splice else RecencySelector)(
        options, valid
    ),
    "mixture": lambda options, valid: MixtureSelector(
        [make_selector(one, valid) for _, one in options.components()]
    ),
    "fifo": FifoSelector,
}


def make_selector(options: Selector, valid: ValidWindows) -> WindowSelector:
    return _BY_KIND[options.kind](options, valid)
