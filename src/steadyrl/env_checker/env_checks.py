"""Checks on the env's implementation: instance isolation, goal functions, API and speed."""

from dataclasses import replace

from steadyrl.env_checker.gymnasium_checker import run_gymnasium_checker
from steadyrl.env_checker.result import CheckMessage
from steadyrl.envs.instance_pool import InstanceLimitError
from steadyrl.envs.manager import EnvManager, EnvProperties, GymEnvManager
from steadyrl.settings import RunSettings
from steadyrl.spaces.entity_inference import (
    describe_entities,
    format_entity_suggestion,
    suggest_entity_keys,
)
from steadyrl.training.advice import format_cost_advice

SLOW_STEP_SECONDS = 0.01


def check_shared_state(envs: EnvManager) -> list[CheckMessage]:
    try:
        if not (isinstance(envs, GymEnvManager) and envs.has_shared_state):
            return []
    except InstanceLimitError as error:
        return [CheckMessage("warning", "copies", str(error))]
    text = (
        "Stepping one env instance changes another, so they share state, such as a physics client "
        "or a class attribute. Training runs each instance in its own process, which is slower."
    )
    return [CheckMessage("warning", "copies", text)]


def check_hindsight(properties: EnvProperties) -> list[CheckMessage]:
    if properties.probe_goals is None:
        return []
    if reason := properties.probe_goals().reason:
        text = f"Hindsight experience replay (HER) will be disabled, because {reason}"
        return [CheckMessage("warning", "hindsight", text)]
    text = (
        "compute_reward reproduces the env's rewards, so DQN and SAC use hindsight experience "
        "replay (HER). A2C and PPO do not support it."
    )
    return [CheckMessage("ok", "hindsight", text)]


def check_entities(properties: EnvProperties) -> list[CheckMessage]:
    if keys := suggest_entity_keys(properties.spaces):
        return [CheckMessage("note", "entities", format_entity_suggestion(keys))]
    return [CheckMessage("ok", "entities", text) for text in describe_entities(properties.spaces)]


def check_gymnasium_api(envs: EnvManager) -> list[CheckMessage]:
    if envs.properties.is_vector:
        return [CheckMessage("note", "gymnasium", "check_env does not support vector envs.")]
    env = envs.train_batch.apply(lambda env: env)[0] if envs.train_batch else envs.first_env
    messages = [
        CheckMessage("warning", "gymnasium", text)
        for text in run_gymnasium_checker(env, envs.properties.spaces)
    ]
    return messages or [CheckMessage("ok", "gymnasium", "check_env passed.")]


def check_speed(step_seconds: float, properties: EnvProperties) -> CheckMessage:
    text = (
        f"{step_seconds * 1e6:,.0f} µs per step: at most {1 / step_seconds:,.0f} steps/s on one "
        "core."
    )
    if properties.jax_env is not None:
        text += " Training compiles this JAX env into its rollouts, which is faster."
        return CheckMessage("ok", "speed", text)
    advice = format_cost_advice(
        replace(properties, step_seconds=step_seconds), RunSettings.steps, RunSettings.algo
    )
    if step_seconds < SLOW_STEP_SECONDS:
        return CheckMessage("ok", "speed", f"{text} {advice}".strip())
    fix = "Profile step(), or train on more cores, which worker processes will use."
    return CheckMessage("warning", "speed", f"{text} {advice} {fix}")
