"""Runs a user's controller in an env, as a baseline or as a demonstrator."""

import copy
import inspect
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadyrl.envs.batch import EnvBatch
from steadyrl.envs.manager import EnvManager
from steadyrl.envs.registry import get_signature
from steadyrl.errors import EnvError, SettingsError
from steadyrl.evaluation.episodes import run_episodes
from steadyrl.evaluation.result import Evaluation
from steadyrl.rollout import PackedObservation
from steadyrl.spaces.action_encoding import convert_action, find_illegal_actions


class Controller:
    """A function of one observation, or an object or class with `act` and perhaps `reset`."""

    def __init__(self, target: Any) -> None:
        self.name = getattr(target, "__name__", type(target).__name__)
        if inspect.isclass(target):
            self._check_call(target, "Pass an instance of it")
            target = target()
        self.target, act = target, getattr(target, "act", target)
        if not callable(act):
            raise SettingsError(
                "Expected a Policy, a Run, the path of a run or a policy file, or a controller, "
                f"not {target!r:.80}. A controller is a function of one observation, or an object "
                "with such an act method."
            )
        self.takes_mask = "mask" in get_signature(act).parameters
        keywords = {"mask": None} if self.takes_mask else {}
        self._check_call(act, "Wrap it in a function of one observation", None, **keywords)

    def _check_call(self, function: Any, fix: str, /, *args: Any, **kwargs: Any) -> None:
        try:
            get_signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise SettingsError(
                f"Cannot call the controller {self.name}: {error}. {fix}."
            ) from None

    def reset(self) -> None:
        if hasattr(self.target, "reset"):
            self.target.reset()

    def act(self, observation: Any, mask: NDArray[np.bool_] | None) -> Any:
        act = getattr(self.target, "act", self.target)
        return act(observation, mask=mask) if self.takes_mask else act(observation)


class ControlledBatch:
    """Envs with one controller each, for one episode per env after each reset."""

    def __init__(self, envs: EnvManager, eval_batch: EnvBatch, controller: Controller) -> None:
        self.batch, self.tap = envs.open_tapped_batch(eval_batch)
        others = (copy.deepcopy(controller) for _ in range(self.batch.size - 1))
        self.controllers = [controller, *others]
        self.active = np.ones(self.batch.size, np.bool_)  # the envs in their first episode
        self._has_acted = False

    def reset_controllers(self, _: object = None) -> None:
        self.active[:], self._has_acted = True, False
        for controller in self.controllers:
            controller.reset()

    def select_actions(
        self, observation: PackedObservation, is_applied: bool = True
    ) -> NDArray[np.float32]:
        """Query the controllers once per step, and return their actions as [N, A] flat samples.

        Args:
            is_applied: Whether the next step takes these actions, whatever the batch passes.
        """
        batch, mask, layout = self.batch, observation.mask, self.batch.spaces.actions
        if self._has_acted:
            self.active &= ~batch.arrays.episode_done[0]
        self._has_acted = True
        samples, actions = np.zeros((batch.size, layout.width), np.float32), [None] * batch.size
        if not self.active.all():  # a vector env also steps its finished envs
            samples = layout.sample_uniform(np.random.default_rng(0), mask, batch.size)
            actions = [*layout.decode_each(samples)]
        for index in np.flatnonzero(self.active).tolist():
            controller, row = self.controllers[index], slice(index, index + 1)
            with batch.watchdog:
                action = controller.act(
                    self.tap.get_observation(index), None if mask is None else mask[index].copy()
                )
            try:
                actions[index], samples[index] = convert_action(layout, action)
                if mask is not None and find_illegal_actions(layout, samples[row], mask[row]):
                    raise EnvError(f"{action!r:.80}, which the action mask forbids")
            except EnvError as error:
                raise EnvError(f"The controller {controller.name} returned {error}.") from None
        if is_applied:
            self.tap.replace_actions(actions)
        return samples

    def evaluate(
        self,
        episodes: int,
        seed: int,
        max_steps: int,
        first_episode: int = 0,
        deadline: float = math.inf,
    ) -> Evaluation:
        """Evaluate on the episode seeds that a policy would get. See `run_episodes`."""
        result = run_episodes(
            self.batch,
            self.select_actions,
            self.reset_controllers,
            episodes,
            seed,
            max_steps,
            first_episode=first_episode,
            deadline=deadline,
        )
        return replace(result, deterministic=True)
