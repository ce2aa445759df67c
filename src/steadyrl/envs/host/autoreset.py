"""A vector env's autoreset mode, which must be declared and is verified against its steps."""

from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from steadyrl.envs.wrapper_chain import list_layers

UNDECLARED_MODE_MESSAGE = (
    "This vector env does not declare its autoreset mode, and a wrong guess would drop or add a "
    'step in every episode. Set metadata = {"autoreset_mode": AutoresetMode.SAME_STEP} if the '
    "step that ends an episode also resets it, NEXT_STEP if the next step does, or DISABLED."
)
NEXT_STEP_MISMATCH_MESSAGE = (
    "the autoreset mode is NEXT_STEP, but the step after an episode's end had a nonzero reward or "
    'a done flag. If the env resets in the final step, set metadata["autoreset_mode"] to SAME_STEP'
)
DISABLED_MISMATCH_MESSAGE = (
    'the autoreset mode is DISABLED, but reset(options={"reset_mask": ...}) changed the '
    "observation of an env outside that mask"
)
_LIBRARY_MODULES = ("gymnasium.", "ale_py.", "steadyrl.envs.")


def find_autoreset_mode(envs: Any) -> AutoresetMode | None:
    # Gymnasium's own classes share one metadata dict between instances; the attribute is safe.
    mode = getattr(envs.unwrapped, "autoreset_mode", None)
    # The base class's dict holds whatever another library's env last wrote there.
    if mode is None and envs.metadata is not VectorEnv.metadata:
        mode = envs.metadata.get("autoreset_mode")
    return None if mode is None else AutoresetMode(mode)


def should_verify_mode(envs: Any) -> bool:
    """Return whether this is a custom env with no wrapper that could alter its reset steps."""
    return len(list_layers(envs)) == 1 and not type(envs).__module__.startswith(_LIBRARY_MODULES)
