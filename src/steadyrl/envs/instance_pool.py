"""The env instances that are open in one process. Each is closed exactly once, at the end."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from steadyrl.console import print_status
from steadyrl.errors import EnvError


class InstanceLimitError(EnvError):
    """Opening an additional env instance failed, although earlier instances opened."""

    def __init__(self, open_count: int, reason: str) -> None:
        super().__init__(open_count, reason)
        self.open_count, self.reason = open_count, reason

    def __str__(self) -> str:
        return (
            f"Only {self.open_count} env instances could be opened. The next one raised "
            f"{self.reason}. If the env limits the number of open instances, set num_envs to "
            f"{max(self.open_count, 1)}."
        )


class InstancePool:
    """Reuses env instances, because a simulator's `close()` may shut down its whole library."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make
        self.instances: list[Any] = []
        self.idle: list[Any] = []  # open, and not in any batch
        self.reserve: list[Any] = []  # open, and used only if no fresh instance can be opened

    def acquire(self) -> Any:
        if self.idle:
            return self.idle.pop(0)
        try:
            env = self.make()
        except Exception as error:
            if self.reserve:
                return self.reserve.pop()
            raise InstanceLimitError(len(self.instances), repr(error)) from error
        if any(
            _unwrap_env(env) is _unwrap_env(other)
            for other in self.instances[:1] + self.instances[-1:]
        ):
            raise EnvError(
                "The factory returned the same env instance twice. Make it create a new "
                "instance on each call."
            )
        self.instances.append(env)
        return env

    def acquire_many(self, count: int) -> list[Any]:
        """Acquire `count` instances. If that fails, the acquired ones become idle again."""
        acquired: list[Any] = []
        try:
            acquired.extend(self.acquire() for _ in range(count))
        except InstanceLimitError:
            self.idle += acquired
            raise
        return acquired

    def discard(self, env: Any) -> None:
        self.instances = [other for other in self.instances if other is not env]
        self.idle = [other for other in self.idle if other is not env]
        _close_env(env)

    def close(self) -> None:
        with ExitStack() as stack:  # so that interrupting one `close` skips no other
            for env in self.instances:
                stack.callback(_close_env, env)
            self.instances, self.idle = [], []


def _unwrap_env(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _close_env(env: Any) -> None:
    try:
        if hasattr(env, "close"):
            env.close()
    # The other envs must still be closed, and the run result is still valid.
    except Exception as error:
        print_status(f"An env's close() raised {error!r}.")
