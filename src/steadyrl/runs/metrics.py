"""One row of metrics.csv. docs/metrics.md explains each column."""

from dataclasses import dataclass, field, fields
from typing import Any

INFO_PREFIX = "info."


@dataclass(frozen=True)
class Metrics:
    """One row of metrics.csv: means over the updates since the previous row.

    Each column is an attribute, which is None if it does not apply to the algorithm or to this
    row. docs/metrics.md explains each column.

    Attributes:
        step: The number of env steps so far.
        episodes: The number of episodes that ended since the previous row.
        episode_return: The mean return of those training episodes, with sampled actions.
        episode_length: The mean length of those episodes.
        recent_return: The mean return of the last 20 training episodes.
        eval_return: The mean return of the greedy policy in the evaluation env.
        success_rate: The fraction of training episodes for which the env reported `is_success`.
        rewarded: The fraction of steps with a nonzero reward.
        late_reward: The mean reward of steps more than 1 / (1 - gamma) steps into their episode.
        extra: Additional columns from the env, the algorithm or the user. They can also be read
            as attributes.
    """

    step: int
    episodes: int
    episode_return: float | None = None
    episode_length: float | None = None
    recent_return: float | None = None
    eval_return: float | None = None
    success_rate: float | None = None
    rewarded: float | None = None
    late_reward: float | None = None
    # Critic and advantages
    explained_variance: float | None = None
    advantage_scale: float | None = None
    target_scale: float | None = None
    value_loss: float | None = None
    critic_grad_norm: float | None = None
    gamma: float | None = None
    # Policy updates
    kl: float | None = None
    shrunk: float | None = None
    step_size: float | None = None
    policy_loss: float | None = None
    actor_grad_norm: float | None = None
    clip_fraction: float | None = None
    # Exploration
    entropy: float | None = None
    curiosity: float | None = None
    saturation: float | None = None
    epsilon: float | None = None
    temperature: float | None = None
    q_value: float | None = None
    extra: dict[str, float] = field(default_factory=dict, hash=False)

    @classmethod
    def from_columns(cls, values: dict[str, Any]) -> Metrics:
        extra = {name: value for name, value in values.items() if name not in COLUMNS}
        return cls(**{name: values.get(name) for name in COLUMNS}, extra=extra)  # type: ignore[arg-type]

    @property
    def info(self) -> dict[str, float]:
        """The mean of each number or flag in `info` at the last step of an episode."""
        return {
            name.removeprefix(INFO_PREFIX): value
            for name, value in self.extra.items()
            if name.startswith(INFO_PREFIX)
        }

    def cells(self) -> dict[str, Any]:
        """Return the value of every column by name, including those in `extra`."""
        return {name: getattr(self, name) for name in COLUMNS} | self.extra

    def __getattr__(self, name: str) -> float:
        if name not in vars(self).get("extra", ()):
            raise AttributeError(f"This row of metrics has no column {name!r}")
        return self.extra[name]


COLUMNS = tuple(column.name for column in fields(Metrics) if column.name != "extra")
