"""Resolves requested settings into a `Job`. Only `resolve_devices` initializes JAX's devices."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from steadyrl.algorithms import ALGORITHM_CLASSES
from steadyrl.engine import sharding
from steadyrl.envs.batch import EnvChange
from steadyrl.envs.factory import EnvFactory
from steadyrl.envs.manager import EnvManager, EnvProperties
from steadyrl.errors import SettingsError
from steadyrl.policy.network import Architecture, Network
from steadyrl.policy.policy import Policy
from steadyrl.policy.serialization import Parameters, read_policy
from steadyrl.policy.torso import TorsoFactory
from steadyrl.runs import directory
from steadyrl.runtime import resources
from steadyrl.runtime.compiler import MIN_THREADED_WORK, configure_jax
from steadyrl.runtime.processes import find_pickling_error
from steadyrl.settings import ALGORITHMS, Config, UnresolvedConfig
from steadyrl.settings.env_kwargs import to_storable
from steadyrl.settings.schema import UNNAMED
from steadyrl.spaces import check_spaces
from steadyrl.training.sources import Sources

# Work is the number of multiplications in the forward pass of one update. Below these thresholds,
# sharding over CPU cores, or transferring each step to an accelerator, costs more than it saves.
MIN_SHARDED_WORK = 4e6
MIN_ACCELERATOR_WORK = {"compiled": 4e6, "gymnasium": 5e7}  # by backend
MIN_STEPS_PER_DEVICE = 512  # per update, because each device repeats the optimizer step
SYNC_SECONDS = 2e-5  # the round trip to one worker, per step
WORKER_START_SECONDS = 1.0
MAX_PREFILL = 50_000  # logged transitions in a replay buffer; more would crowd out new ones
NO_SOURCES = Sources()
MIN_ENV_BYTES = 10_000  # a lower bound on the memory of one host env


@dataclass(frozen=True)
class Job:
    """The specification of a run. If `path` contains a checkpoint, training resumes from it."""

    config: Config
    factory: EnvFactory
    architecture: Architecture
    torso: TorsoFactory | None = None
    initial_parameters: Parameters | None = None  # for fine-tuning
    path: Path | None = None
    can_start_workers: bool = True  # False if other jobs use the remaining cores
    runs_user_code: bool = False  # whether a callback or a Trainer's caller runs between rollouts
    modified_globals: tuple[str, ...] = ()  # from `EnvProperties.modified_globals`
    env_changes: tuple[EnvChange, ...] = ()  # to reapply on resume
    warnings: tuple[str, ...] = ()  # about features that planning disabled
    sources: Sources = NO_SOURCES

    @property
    def uses_user_instance(self) -> bool:
        """Whether the job steps a user-owned env instance, which cannot be duplicated."""
        return self.factory.is_user_owned and self.config.run.backend == "gymnasium"

    def derive_seed_job(self, seed: int, run_directory: Path) -> Job:
        config = self.config.replace_run(seed=seed, seeds=1)
        return replace(self, config=config, path=directory.get_seed_directory(run_directory, seed))


def plan_job(
    requested: UnresolvedConfig,
    factory: EnvFactory,
    properties: EnvProperties,
    torso: TorsoFactory | None = None,
    initial_policy: Policy | None = None,
    sources: Sources = NO_SOURCES,
) -> Job:
    """Resolve the settings that depend on the env. `resolve_devices` resolves the hardware."""
    run, fixed_settings = replace(requested.run, **sources.names), dict[str, Any]()
    if properties.num_envs is not None:
        fixed_settings["num_envs"] = properties.num_envs * sharding.get_process_count()
        num_envs = requested.algorithm.get_explicit().get("num_envs", 1)
        if not properties.is_vector and num_envs > fixed_settings["num_envs"]:
            raise SettingsError(
                f"num_envs={num_envs} requires several envs, but this env instance cannot be "
                "copied. Pass a factory, such as `lambda: MyEnv(...)`, or set num_envs=1."
            )
    network = initial_policy.network if initial_policy else None
    parameters = initial_policy.parameters if initial_policy else None
    if run.start_from:
        path = Path(run.start_from).resolve()
        run = replace(run, start_from=str(path))
        network, parameters = read_policy(path, torso)[:2]
    if network:
        if run.entities and not network.spaces.entities.sets:
            raise SettingsError(
                "Fine-tuning keeps the architecture, and the initial policy has no entity sets. "
                "Omit entities, or pass that policy as demonstrations instead of start_from."
            )
        check_spaces(network.spaces, properties.spaces)
        fixed_settings |= _get_inherited_settings(requested, network.architecture)
        torso = network.custom_torso
    # `eval_factory` has only the evaluation arguments that apply to its env.
    if not factory.eval_factory:
        eval_kwargs = {}
    elif run.eval_env:
        eval_kwargs = factory.eval_factory.kwargs
    else:
        eval_kwargs = run.eval_env_kwargs
    run = replace(run, eval_env_kwargs=to_storable(eval_kwargs))
    can_relabel, warnings = _plan_hindsight(requested, properties)
    entities = (network.spaces if network else properties.spaces).entities
    shape = properties.shape._replace(can_relabel=can_relabel, has_entities=bool(entities.sets))
    # The origin derives from the first observation, which can differ between processes.
    origin = sharding.broadcast_from_primary(properties.spaces.origin)
    if run.demonstrations:
        spaces = properties.spaces.replace(origin=origin)
        sources = sources.read_log(
            network.architecture.apply_encoding(spaces) if network else spaces
        )
    fixed_settings |= _plan_prefill(requested, sources, properties if can_relabel else None)
    if factory.returns_cost and not requested.algorithm.cost_limits:
        warnings += (
            "The env returns a cost, which training ignores. To limit it, set cost_limit.",
        )
    config = replace(requested, run=run).resolve(shape, properties.time_limit, **fixed_settings)
    uses_jax_env = properties.jax_env is not None and run.backend != "gymnasium"
    config = config.replace_run(env=factory.name, env_kwargs=to_storable(factory.kwargs))
    config = config.replace_run(wrappers=[*map(str, factory.wrappers)])
    if run.eval_env and factory.eval_factory:
        config = config.replace_run(eval_env=factory.eval_factory.name or UNNAMED)
    if run.backend == "auto":
        config = config.replace_run(backend="compiled" if uses_jax_env else "gymnasium")
    if network:
        architecture = network.architecture
    else:
        architecture = Architecture.from_settings(
            config.algorithm, origin=origin, entities=entities
        )
    architecture = replace(architecture, ignored=factory.ignored, strict_env=True)
    return Job(
        config,
        factory,
        architecture,
        torso,
        parameters,
        modified_globals=properties.modified_globals,
        warnings=warnings,
        sources=sources,
    )


def _plan_prefill(
    requested: UnresolvedConfig, sources: Sources, goal_env: EnvProperties | None
) -> dict[str, int]:
    """Return the `prefill` setting, if the algorithm has one. `goal_env` is set if HER is on."""
    if "prefill" not in requested.algorithm.get_specs():
        return {}
    count = 0 if sources.demonstrations is None else requested.run.demonstration_steps
    if sources.log:
        goals = goal_env.probe_goals().functions if goal_env and goal_env.probe_goals else None
        needs_info = goals is not None and goals.info_layout is not None  # which no log has
        count = 0 if needs_info else sources.log.transition_count
    default = min(count, MAX_PREFILL) if sources.log else count
    return {"prefill": min(requested.algorithm.get_explicit().get("prefill", default), count)}


def _plan_hindsight(
    requested: UnresolvedConfig, properties: EnvProperties
) -> tuple[bool, tuple[str, ...]]:
    """Return whether hindsight can be enabled, and a warning if a goal env cannot use it."""
    explicit_ratio = requested.algorithm.get_explicit().get("hindsight")
    if "hindsight" not in requested.algorithm.get_specs() or explicit_ratio == 0:
        return False, ()
    reason = "the observation needs the keys achieved_goal and desired_goal."
    if properties.probe_goals:
        functions, reason = properties.probe_goals()
        if functions:
            return True, ()
    if explicit_ratio:
        raise SettingsError(f"hindsight cannot be used, because {reason} Or set hindsight=0.")
    warnings = (f"Hindsight is off, because {reason}",) if properties.probe_goals else ()
    return False, warnings


def resolve_devices(job: Job, properties: EnvProperties) -> Job:
    """Validate `job` against the env, then resolve `device` and `devices` and initialize JAX."""
    run, settings = job.config.run, job.config.algorithm
    if run.backend == "compiled" and properties.jax_env is None:
        raise SettingsError(
            f"backend=compiled requires a JAX env, but {job.factory.label} has no equivalent JAX "
            "implementation. Only Gymnasium's unmodified classic-control envs have one. Use "
            "--backend gymnasium."
        )
    if run.backend == "gymnasium":
        _validate_host_env_settings(job, properties)
    if reason := ALGORITHM_CLASSES[run.algo].validate_action_space(properties.spaces.actions):
        raise SettingsError(reason)
    frames, image_bytes = settings.stored_frame_count, properties.spaces.observations.widths[1]
    needs_whole_steps = settings.uses_hindsight or settings.prefilled_update_count
    if frames and (not image_bytes or image_bytes % frames or needs_whole_steps):
        raise SettingsError(
            f"frames must divide the {image_bytes:,} bytes of an observation's images, and is "
            f"incompatible with hindsight and prefill. Got frames={frames}; set frames=0."
        )
    configure_jax()
    network = Network(properties.spaces, job.architecture, job.torso)
    config = job.config.replace_run(**_select_device_settings(job.config, network))
    if config.run.device == "cpu":
        _check_memory(config, network)
    return replace(job, config=config)


def create_mesh(config: Config, network: Network) -> sharding.DeviceMesh:
    is_threaded = config.algorithm.gradient_batch_size * network.size >= MIN_THREADED_WORK
    return sharding.select_devices(config.run.device, config.run.devices, is_threaded)


def count_workers(job: Job, envs: EnvManager, num_envs: int) -> tuple[int, str]:
    """Return the number of processes that step a host env, and advice if more would be faster.

    The automatic count depends on a timing, so it exceeds 1 only if workers cannot change the
    result of the run.
    """
    run = job.config.run
    if run.workers or not job.can_start_workers:
        return min(run.workers or 1, num_envs), ""
    count = estimate_best_worker_count(envs.properties, num_envs, run.steps)
    if count == 1 or not (reason := find_worker_blocker(job, envs)):
        return count, ""
    speedup = _estimate_step_seconds(envs.properties, num_envs, 1)
    speedup /= _estimate_step_seconds(envs.properties, num_envs, count)
    return 1, f"workers={count} would step the envs about {speedup:.1f} times as fast, but {reason}"


def find_worker_blocker(job: Job, envs: EnvManager) -> str:
    """Return why `envs` must not use worker processes, or an empty string if they can."""
    if reason := find_pickling_error(envs.factory.open):
        return f"the env cannot be sent to another process ({reason})"
    if job.config.run.workers:
        return ""
    if envs.properties.modified_globals:
        return describe_modified_globals(envs.properties.modified_globals)
    if job.runs_user_code:
        return "workers would not see a global variable that your code changes during the run"
    return ""


def describe_modified_globals(names: tuple[str, ...]) -> str:
    return f"another process would not see the current value of {', '.join(names[:3])}"


def estimate_best_worker_count(properties: EnvProperties, num_envs: int, steps: float) -> int:
    """Return the fastest worker count, or 1 if `steps` steps do not amortize the startup time."""
    estimate_seconds = partial(_estimate_step_seconds, properties, num_envs)
    count = min(range(1, min(resources.count_cores(), num_envs) + 1), key=estimate_seconds)
    saved_seconds = (estimate_seconds(1) - estimate_seconds(count)) * steps / num_envs
    return count if saved_seconds > WORKER_START_SECONDS else 1


def _estimate_step_seconds(properties: EnvProperties, num_envs: int, worker_count: int) -> float:
    """Estimate the wall-clock time of one step of all envs."""
    env_seconds = math.ceil(num_envs / worker_count) * properties.step_seconds
    return env_seconds + (worker_count - 1) * SYNC_SECONDS


def _validate_host_env_settings(job: Job, properties: EnvProperties) -> None:
    run = job.config.run
    if properties.is_vector and run.workers > 1:
        raise SettingsError(
            f"workers={run.workers} is not supported for a vector env, which steps its own "
            "sub-envs. Set workers=auto."
        )
    if run.env_restarts and (properties.is_vector or job.uses_user_instance):
        raise SettingsError(
            f"env_restarts={run.env_restarts} recreates individual envs, which is not possible for "
            "a vector env or an env instance. Pass a factory that creates one env."
        )
    if run.workers > 1 and (reason := find_pickling_error(job.factory.open)):
        raise SettingsError(
            f"This env cannot be sent to a worker ({reason}). Create the objects that it needs "
            "inside the factory, or set workers to 1."
        )


def _get_inherited_settings(
    requested: UnresolvedConfig, architecture: Architecture
) -> dict[str, Any]:
    """Return the settings that fine-tuning inherits from the initial policy's `architecture`."""
    inherited, label = dataclasses.asdict(architecture), requested.run.start_from or "The policy"
    settings = requested.algorithm
    if architecture.head not in settings.heads:
        compatible = " or ".join(
            name
            for name, settings_class in ALGORITHMS.items()
            if architecture.head in settings_class.heads
        )
        raise SettingsError(
            f"{label} cannot be fine-tuned with algo={settings.name}. Set algo to {compatible}."
        )
    inherited |= settings.heads[architecture.head]
    inherited = {name: value for name, value in inherited.items() if name in settings.get_specs()}
    for name, value in settings.get_explicit().items():
        if inherited.get(name, value) != value:
            raise SettingsError(
                f"{label} has {name}={inherited[name]}, but {name}={value} was requested. "
                f"Fine-tuning keeps the architecture, so omit {name} or set it to match."
            )
    return inherited


def _select_device_settings(config: Config, network: Network) -> dict[str, Any]:
    """Return the resolved values of `device` and `devices`."""
    run, settings = config.run, config.algorithm
    work = settings.batch_size * network.size
    uses_jax_env = run.backend == "compiled"
    requested_count = run.devices or 1
    if not run.devices and uses_jax_env and settings.shards_exactly:
        max_count = min(
            resources.count_cores(),
            int(work / MIN_SHARDED_WORK),
            settings.batch_size // MIN_STEPS_PER_DEVICE,
        )
        divisors = (n for n in range(1, max_count + 1) if settings.num_envs % n == 0)
        requested_count = max(divisors, default=1)
    concurrent_work = work * run.seeds if uses_jax_env else work
    prefers_accelerator = concurrent_work >= MIN_ACCELERATOR_WORK[run.backend] or run.devices > 1
    platform = "cpu" if run.device == "auto" and not prefers_accelerator else run.device
    if platform == "cpu":
        sharding.restrict_to_cpu()
    platform = jax.default_backend() if platform == "auto" else platform
    if not run.devices and platform != "cpu":
        requested_count = 1
    mesh = create_mesh(config.replace_run(device=platform, devices=requested_count), network)
    device_count = len(mesh.devices)
    if settings.num_envs % device_count:
        nearest = max(round(settings.num_envs / device_count), 1) * device_count
        raise SettingsError(
            f"num_envs={settings.num_envs} is not divisible by devices={device_count}. "
            f"Set num_envs={nearest}."
        )
    return {"device": platform, "devices": device_count}


def estimate_memory(config: Config, network: Network) -> Counter[str]:
    """Estimate the bytes that one run needs, keyed by the settings that would reduce them."""
    settings, row_bytes = config.algorithm, network.spaces.observations.row_bytes + 16
    algorithm = ALGORITHM_CLASSES[settings.name](network, settings, lambda x: x)
    usage = Counter(algorithm.estimate_memory(row_bytes))
    env_bytes = settings.num_envs * MIN_ENV_BYTES if config.run.backend == "gymnasium" else 0
    usage["num_envs or rollout"] += 4 * settings.batch_size * row_bytes + env_bytes
    usage["hidden"] += 4 * 8 * network.size  # float32 params, gradients, optimizer state, copies
    return usage


def _check_memory(config: Config, network: Network) -> None:
    usage = estimate_memory(config, network)
    process_bytes = usage.total() / sharding.get_process_count()
    total_bytes = process_bytes * min(config.run.seeds, resources.count_cores())
    limits = (
        (total_bytes, resources.get_memory_limit()),
        (process_bytes, resources.get_free_address_space()),
    )
    for required, limit in sorted(limits, key=lambda pair: pair[1] / pair[0]):  # tightest first
        if required > limit:
            raise SettingsError(
                f"These settings need about {required / 1e9:,.1f} GB of memory, and this process "
                f"may use {limit / 1e9:,.1f} GB. Lower {max(usage, key=usage.__getitem__)}."
            )
