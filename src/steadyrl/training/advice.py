"""Advice on slow envs and goal envs. It is only printed, and does not affect training."""

from datetime import timedelta

from steadyrl.algorithms import ALGORITHM_CLASSES
from steadyrl.envs.manager import EnvProperties
from steadyrl.settings.algorithms import AlgorithmSettings, ReplaySettings

MIN_REPORTED_SECONDS = 30
# The approximate cost of off-policy updates per env step. On a slower env, their sample
# efficiency outweighs that cost.
REPLAY_SECONDS = 1e-3


def _list_off_policy_algorithms(properties: EnvProperties) -> list[str]:
    """List the off-policy algorithms that support the env's action space."""
    return [
        name
        for name, algorithm_class in ALGORITHM_CLASSES.items()
        if issubclass(algorithm_class.settings_class, ReplaySettings)
        and not algorithm_class.validate_action_space(properties.spaces.actions)
    ]


def format_hindsight_advice(properties: EnvProperties, settings: AlgorithmSettings) -> str:
    """Return a notice if `settings` disable hindsight on a goal env, otherwise an empty string."""
    if properties.probe_goals is None or settings.uses_hindsight:
        return ""
    if isinstance(settings, ReplaySettings):
        return "This goal env trains without hindsight, because hindsight=0."
    alternatives = "".join(
        f" --algo {name} supports it." for name in _list_off_policy_algorithms(properties)
    )
    return f"This goal env trains without hindsight, which {settings.name} lacks.{alternatives}"


def format_cost_advice(properties: EnvProperties, steps: int, algo: str) -> str:
    """Return an estimate of the env's total step time, or "" if under `MIN_REPORTED_SECONDS`."""
    if (seconds := properties.step_seconds * steps) < MIN_REPORTED_SECONDS:
        return ""
    text = f"At {properties.step_seconds * 1e3:.3g} ms per step, {steps:,} steps take the env"
    text += f" {timedelta(seconds=round(seconds))} on one core, and less with workers."
    off_policy = _list_off_policy_algorithms(properties)
    if properties.step_seconds >= REPLAY_SECONDS and off_policy and algo not in off_policy:
        text += f" For an env this slow, consider --algo {off_policy[0]}, which reuses each step."
    return text
