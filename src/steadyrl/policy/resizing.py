"""Lets one policy act on entity sets of any size, with one compiled program per power of two."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadyrl.policy.network import Network
from steadyrl.rollout import PackedObservation
from steadyrl.spaces import Spaces
from steadyrl.spaces.actions import MaskLayout
from steadyrl.spaces.entities import list_option_counts
from steadyrl.spaces.masks import count_flags

MIN_PADDED_CAPACITY = 16


@lru_cache(maxsize=32)
def resize_network(network: Network, capacities: tuple[int, ...]) -> Network:
    """Return a network that takes the same parameters, for sets of other capacities."""
    if capacities == network.spaces.observations.capacities:
        return network
    return Network(network.spaces.resize(capacities), network.architecture)


def infer_capacities(spaces: Spaces, counts: Sequence[int], mask: Any) -> tuple[int, ...]:
    """Return the capacities of the env that sets of `counts` entities and `mask` come from.

    Fixed options follow the entities' own. So for a Sequence, their indices are those of training,
    unless the set is longer than that allows, or a mask shows another number of options.
    """
    layout, pointers, capacities = spaces.observations, spaces.entities.pointers, [*counts]
    for index, roots in enumerate(spaces.entities.sets):
        if roots[0] in layout.sequence_paths:
            capacities[index] = max(counts[index], layout.capacities[index])
            if (
                mask is not None
                and spaces.actions.width == 1
                and pointers[:1]
                and pointers[0].set_index == index
            ):
                capacities[index] = max(count_flags(mask) - pointers[0].fixed_count, 1)
    return tuple(capacities)


class Padding:
    """Converts between the packed arrays of `spaces` and those of a network with larger sets."""

    def __init__(self, network: Network, capacities: tuple[int, ...]) -> None:
        self.spaces = network.spaces.resize(capacities)
        capacities = self.spaces.observations.capacities
        padded_capacities = tuple(
            max(1 << (capacity - 1).bit_length(), MIN_PADDED_CAPACITY) for capacity in capacities
        )
        self.network = resize_network(network, padded_capacities)
        padded = self.network.spaces
        self.added_counts = np.subtract(padded.observations.capacities, capacities)
        # For each element, the padded index of each of its options.
        options = [np.arange(count) for count in list_option_counts(self.spaces.actions.space)]
        for element, set_index, _ in self.spaces.entities.pointers:
            options[element][capacities[set_index] :] += self.added_counts[set_index]
        if options and padded.actions.mask_layout == MaskLayout.JOINT:
            sizes = list_option_counts(padded.actions.space)
            options = [np.ravel_multi_index(np.ix_(*options), sizes).ravel()]
        elif not self.spaces.entities.pointers:
            options = [np.arange(count) for count in padded.actions.category_counts]
        self.options, starts = options, np.cumsum((0, *padded.actions.category_counts))
        self.mask_columns = np.array(
            [x + y for row, y in zip(options, starts, strict=False) for x in row], int
        )

    def pad(self, packed: PackedObservation, size: int) -> PackedObservation:
        layout, padded_spaces = self.spaces.observations, self.network.spaces
        padded = padded_spaces.observations.allocate(size)
        for field, target in zip(layout.fields, padded_spaces.observations.fields, strict=True):
            values = field.read(packed)
            target.read(padded)[:, : values.shape[1]] = values
        padding_columns = slice(-len(self.added_counts), None)
        padded.floats[:, padding_columns] = packed.floats[:, padding_columns] + self.added_counts
        if not self.options:
            return padded
        mask = np.zeros((size, sum(padded_spaces.actions.category_counts)), np.bool_)
        mask[:, self.mask_columns] = True if packed.mask is None else packed.mask
        return padded._replace(mask=mask)

    def unpad_actions(self, sample: NDArray[np.float32]) -> NDArray[np.float32]:
        sample = np.array(sample)
        for column, options in enumerate(self.options, self.spaces.actions.continuous_count):
            sample[:, column] = np.searchsorted(options, sample[:, column])
        return sample


get_padding = lru_cache(maxsize=256)(Padding)
