"""An env's observation and action layouts together, and their compatibility with a policy."""

import json
from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from steadyrl.errors import SettingsError
from steadyrl.rollout import AnyArray, PackedObservation
from steadyrl.settings import TaskShape
from steadyrl.spaces.actions import ActionLayout, MaskLayout
from steadyrl.spaces.entities import (
    NO_ENTITIES,
    EntitySpec,
    find_capacities,
    find_sequences,
    list_option_counts,
    resize_spaces,
)
from steadyrl.spaces.info import InfoLayout
from steadyrl.spaces.masks import MASK_KEY
from steadyrl.spaces.observations import Field, ObservationLayout, Origin
from steadyrl.spaces.tree import check_size, deserialize_space, serialize_space


class Goals(NamedTuple):
    """The `achieved_goal` and `desired_goal` fields. Those keys derive from the field names."""

    achieved: Field
    desired: Field


class Spaces:
    """An env's observation and action layouts, and whether it masks actions.

    Args:
        observation: The env's observation space.
        action: The env's action space.
        masked: Whether the env provides an action mask outside its observation.
        origin: The offsets to subtract from observation values of large magnitude.
        mask_layout: What the flags of the mask refer to.
        channel_first_stacks: Whether the frames of a stack can have their channels first.
        info_layout: The entries of each step's `info` that a rollout stores, if any.
        rejects_mask: Whether a mask in a step's `info` is an error, because `reset` returned none.
        sinh_actions: Whether unbounded actions have a logarithmic scale. See `ActionLayout`.
        entities: The entity sets. By default, each Sequence is one that no action points at.
        max_entities: The capacity of such a Sequence, or 0 for the default.

    Attributes:
        masked: Whether packed observations have a mask, which includes that of absent entities.
        has_env_mask: Whether the env provides a mask.
    """

    def __init__(
        self,
        observation: Space[Any],
        action: Space[Any],
        masked: bool = False,
        origin: Origin = (),
        mask_layout: MaskLayout = MaskLayout.DISCRETE,
        channel_first_stacks: bool = True,
        info_layout: InfoLayout | None = None,
        rejects_mask: bool = False,
        sinh_actions: bool = True,
        entities: EntitySpec = NO_ENTITIES,
        max_entities: int = 0,
    ) -> None:
        check_size(observation, "observation")
        check_size(action, "action")
        self.actions = ActionLayout(action, mask_layout, sinh_actions)
        is_maskable = bool(self.actions.category_counts)
        self.mask_in_observation = is_maskable and MASK_KEY in getattr(observation, "spaces", ())
        self.has_env_mask = self.mask_in_observation or (masked and is_maskable)
        sequences = find_sequences(observation)
        self.entities = entities if entities.sets else EntitySpec(tuple((x,) for x in sequences))
        self.max_entities = max_entities
        self.masked = self.has_env_mask or any(
            entities.sets[pointer.set_index][0] in sequences for pointer in entities.pointers
        )
        self.observations = ObservationLayout(
            observation,
            sum(self.actions.category_counts) if self.masked else 0,
            origin,
            channel_first_stacks,
            self.entities,
            find_capacities(observation, action, self.entities, max_entities),
        )
        self.origin, self.channel_first_stacks = origin, channel_first_stacks
        self.info_layout, self.rejects_mask = info_layout, rejects_mask
        self.sinh_actions = sinh_actions

    def replace(self, **changes: Any) -> Spaces:
        """Return a copy with new values for some of the constructor's arguments."""
        names = ("origin", "channel_first_stacks", "info_layout", "rejects_mask", "sinh_actions")
        arguments = {name: getattr(self, name) for name in (*names, "entities", "max_entities")}
        arguments |= {"observation": self.observations.space, "action": self.actions.space}
        arguments |= {"masked": self.has_env_mask, "mask_layout": self.actions.mask_layout}
        return Spaces(**arguments | changes)

    def resize(self, capacities: Sequence[int]) -> Spaces:
        """Return the spaces of the same task with other numbers of entities."""
        layout = self.observations
        observation, action = resize_spaces(
            layout.space, self.actions.space, self.entities, capacities
        )
        pointed_sets = {pointer.set_index for pointer in self.entities.pointers}
        free_capacities = [
            capacity
            for index, capacity in enumerate(capacities)
            if index not in pointed_sets and self.entities.sets[index][0] in layout.sequence_paths
        ]
        max_entities = max(free_capacities, default=0)
        return self.replace(observation=observation, action=action, max_entities=max_entities)

    def mask_absent_entities(self, mask: AnyArray, counts: Sequence[int]) -> AnyArray:
        """Return a flat mask without the options beyond the `counts` of entities in each set.

        Args:
            mask: The env's flat mask, or None if it has none.
        """
        options = [np.ones(count, np.bool_) for count in list_option_counts(self.actions.space)]
        for element, set_index, _ in self.entities.pointers:
            options[element][counts[set_index] : self.observations.capacities[set_index]] = False
            options[element][-1] |= not options[element].any()  # an empty set still needs an action
        if self.actions.mask_layout == MaskLayout.JOINT:
            options = [reduce(np.logical_and.outer, options).ravel()]
        return np.concatenate(options) & (True if mask is None else mask)

    @property
    def info_keys(self) -> tuple[str, ...]:
        """The keys of `info`, such as costs, whose values end each of its packed rows."""
        return self.info_layout.scalar_keys if self.info_layout else ()

    def get_info_values(self, rows: AnyArray) -> AnyArray:
        """Return the [..., K] values of `info_keys`, from packed rows of `info`."""
        return rows[..., rows.shape[-1] - len(self.info_keys) :]

    @property
    def goals(self) -> Goals | None:
        """The goal fields of a goal-conditioned env, if they are interchangeable; else None."""
        fields = {field.path: field for field in self.observations.fields if field.origin is None}
        achieved, desired = (fields.get((f"{kind}_goal",)) for kind in Goals._fields)
        if not (achieved and desired):
            return None
        formats = {(goal.shape, goal.in_bytes, goal.categorical) for goal in (achieved, desired)}
        return Goals(achieved, desired) if len(formats) == 1 else None

    @property
    def shape(self) -> TaskShape:
        fields = self.observations.fields
        return TaskShape(
            features=sum(
                field.feature_count
                for field in fields
                if not (field.image or field.categorical) and field.entity_set is None
            ),
            image_side=max((min(field.image[:2]) for field in fields if field.image), default=0),
            continuous_actions=self.actions.continuous_count,
            image_size=max((field.feature_count for field in fields if field.image), default=0),
            has_entities=bool(self.entities.sets),
        )

    def pack(self, leaves: list[AnyArray], mask: AnyArray = None) -> PackedObservation:
        """Pack one traced [B, *shape] array per field, with any origin already subtracted."""
        fields = list(zip(self.observations.fields, leaves, strict=True))

        def concatenate_rows(dtype: Any, arrays: list[AnyArray]) -> AnyArray:
            rows = [x.reshape(len(x), -1).astype(dtype) for x in arrays]
            return rows[0].__array_namespace__().concat(rows, axis=1) if rows else None

        floats = [x for field, x in fields if not field.in_bytes]
        if set_count := len(self.entities.sets):
            floats.append(leaves[0].__array_namespace__().zeros((len(leaves[0]), set_count)))
        if masks := [x for field, x in fields if field.path[:1] == (MASK_KEY,)]:
            mask = concatenate_rows(bool, masks) if self.mask_in_observation else mask
        return PackedObservation(
            concatenate_rows("float32", floats),
            concatenate_rows("uint8", [x for field, x in fields if field.in_bytes]),
            mask,
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "observation": serialize_space(self.observations.space),
            "action": serialize_space(self.actions.space),
            "masked": self.has_env_mask,
            "mask_layout": self.actions.mask_layout.value,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Spaces:
        observation, action = (deserialize_space(data[role]) for role in ("observation", "action"))
        return cls(observation, action, data["masked"], mask_layout=MaskLayout(data["mask_layout"]))

    @cached_property
    def _comparison_key(self) -> str:
        return json.dumps(
            [
                self.to_json(),
                self.info_layout,
                self.sinh_actions,
                self.entities,
                self.observations.capacities,
            ]
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spaces) and self._comparison_key == other._comparison_key

    def __hash__(self) -> int:
        return hash(self._comparison_key)


def check_spaces(policy_spaces: Spaces, env_spaces: Spaces) -> None:
    """Raise `SettingsError` unless a policy with `policy_spaces` can act in `env_spaces`.

    Observation bounds may differ, since inputs are normalized by running statistics instead.
    So may the numbers of entities.
    """
    env_spaces = env_spaces.replace(entities=policy_spaces.entities)
    if policy_spaces.entities.sets:
        policy_spaces = policy_spaces.resize(env_spaces.observations.capacities)
    if _get_field_signatures(policy_spaces) != _get_field_signatures(env_spaces):
        raise _create_mismatch_error(
            "observation", policy_spaces.observations.space, env_spaces.observations.space
        )
    if policy_spaces.to_json()["action"] != env_spaces.to_json()["action"]:
        raise _create_mismatch_error(
            "action", policy_spaces.actions.space, env_spaces.actions.space
        )
    expected, actual = policy_spaces.actions.mask_layout, env_spaces.actions.mask_layout
    if expected != actual:
        raise SettingsError(
            f"The policy's action distribution has the mask layout {expected.value!r}, but the "
            f"env's mask has {actual.value!r}. Use an env that masks actions as in training."
        )


def _get_field_signatures(spaces: Spaces) -> list[tuple[Any, ...]]:
    return [
        (f.path, f.shape, f.in_bytes, f.is_text, f.space if f.categorical else None)
        for f in spaces.observations.fields
    ]


def _create_mismatch_error(role: str, expected: Space[Any], actual: Space[Any]) -> SettingsError:
    return SettingsError(
        f"The policy's {role} space is {expected}, but the env's is {actual}. "
        "Use an env with the policy's spaces."
    )
