"""ale-py's vector env, which steps and preprocesses Atari games in C++."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from steadyrl.envs import registry
from steadyrl.envs.adapters.base import EnvAdapter, EnvKind
from steadyrl.envs.wrapper_chain import describe_reward_clipping, replace_core
from steadyrl.errors import EnvError


class AtariEnvs(VectorWrapper):
    """Exposes the properties that `AtariVectorEnv` does not.

    Args:
        envs: An `AtariVectorEnv`.
        options: Its constructor arguments, which it does not store, or None if unknown.
        lives_end_episodes: Whether the learner treats a lost life as a termination.
    """

    def __init__(
        self, envs: Any, options: dict[str, Any] | None, lives_end_episodes: bool = False
    ) -> None:
        super().__init__(envs)
        if envs.batch_size != envs.num_envs:
            raise EnvError("This AtariVectorEnv is asynchronous. Leave batch_size at 0.")
        # ALE writes its mode into a dict that all vector envs share.
        self.metadata = {**envs.metadata, "autoreset_mode": envs.autoreset_mode}
        self.lives_end_episodes = lives_end_episodes
        self.stack_size = envs.single_observation_space.shape[0]
        self.score_distortion = _describe_score_distortion(options)


def _describe_score_distortion(options: dict[str, Any] | None) -> str:
    if options is None:
        return (
            "An AtariVectorEnv does not expose whether it was built with reward_clipping, its "
            "default, which would distort returns. Pass the game's id, such as ALE/Pong-v5, or "
            "gym.make_vec(id, reward_clipping=False)."
        )
    if options.get("reward_clipping", True):
        return describe_reward_clipping("reward_clipping")
    if options.get("episodic_life") or options.get("life_loss_info"):
        return (
            "With episodic_life or life_loss_info, returns would cover single lives. Pass the "
            "game's id instead: a lost life is then terminal for learning, and returns cover "
            "full games."
        )
    return ""


def _create_envs(
    spec_kwargs: dict[str, Any], kwargs: dict[str, Any], num_envs: int, is_wrapped: bool
) -> AtariEnvs:
    """ALE's defaults are the standard preprocessing: 84 x 84 gray, frame skip 4, stacks of 4."""
    from ale_py.vector_env import AtariVectorEnv

    game_options = ("game", "repeat_action_probability", "full_action_space")
    options = {key: spec_kwargs[key] for key in game_options if key in spec_kwargs}
    # Same-step resets waste no step, but Gymnasium's observation wrappers reject them.
    mode = AutoresetMode.NEXT_STEP if is_wrapped else AutoresetMode.SAME_STEP
    options |= {"autoreset_mode": mode, "reward_clipping": False} | kwargs
    # ALE's own implementations of these options restart the game, or hide where it ends.
    life_options = [options.pop("episodic_life", True), options.pop("life_loss_info", False)]
    envs = registry.build_env(AtariVectorEnv, num_envs=num_envs, **options)
    return AtariEnvs(envs, options, any(life_options))


def _create_factory(spec: EnvSpec, kwargs: dict[str, Any]) -> Callable[..., AtariEnvs]:
    return partial(_create_envs, spec.kwargs, kwargs)


def _is_atari_vector_env(env: Any) -> bool:
    return isinstance(env, VectorEnv) and type(env.unwrapped).__module__.startswith("ale_py.")


def _adapt_env(envs: Any) -> Any:
    if isinstance(envs, AtariEnvs):
        return envs
    spec = envs.unwrapped.spec
    return replace_core(envs, AtariEnvs(envs.unwrapped, spec.kwargs if spec else None))


ADAPTER = EnvAdapter(
    EnvKind.VECTOR,
    _is_atari_vector_env,
    _adapt_env,
    entry_point="ale_py",
    create_factory=_create_factory,
)
