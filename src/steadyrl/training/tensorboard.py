"""TensorBoard logging, with the tags of Stable-Baselines3 where an equivalent exists."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from steadyrl.errors import import_optional
from steadyrl.runs.metrics import Metrics
from steadyrl.storage import handle_write_errors
from steadyrl.training.loop import Loop, Observer

FLUSH_SECONDS = 5
# Any other column is logged as train/<column>, which often matches Stable-Baselines3 too.
TAGS = {
    "episodes": "rollout/episodes",
    "episode_return": "rollout/episode_return",
    "recent_return": "rollout/ep_rew_mean",
    "episode_length": "rollout/ep_len_mean",
    "rewarded": "rollout/rewarded",
    "late_reward": "rollout/late_reward",
    "epsilon": "rollout/exploration_rate",
    "eval_return": "eval/mean_reward",
    "success_rate": "rollout/success_rate",
    "eval_success_rate": "eval/success_rate",
    "temperature": "train/ent_coef",
    "kl": "train/approx_kl",
    "step_size": "train/learning_rate",
}


def to_scalars(row: Metrics) -> dict[str, float]:
    values = {name: x for name, x in row.cells().items() if x is not None and name != "step"}
    if row.entropy is not None:
        values["entropy_loss"] = -row.entropy
    if row.clip_fraction is not None:  # PPO
        values["policy_gradient_loss"] = values.pop("policy_loss")
    if row.temperature is not None:  # SAC
        values |= {"actor_loss": values.pop("policy_loss"), "critic_loss": values.pop("value_loss")}
    elif row.q_value is not None:  # DQN
        values["loss"] = values.pop("value_loss")
    return {_get_tag(name): value for name, value in values.items()}


def _get_tag(column: str) -> str:
    prefix, _, name = column.partition(".")
    if prefix in ("info", "eval_info"):
        return f"{prefix}/{name}"
    return TAGS.get(column, f"train/{column}")


class TensorBoard(Observer):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.writer: Any = None

    def on_chunk_end(self, loop: Loop, rows: Sequence[Metrics]) -> bool:
        for row in rows:
            self._write_scalars(row.step, to_scalars(row))
        return False

    def on_metrics_update(self, loop: Loop, row: Metrics) -> None:
        user_scalars = {
            tag: x for name, x in row.extra.items() if (tag := _get_tag(name)) == f"train/{name}"
        }
        self._write_scalars(row.step, user_scalars)

    def _write_scalars(self, step: int, values: dict[str, float]) -> None:
        self.writer = self.writer or _open_writer(self.path / "tensorboard", step)
        from tensorboardX.proto.summary_pb2 import Summary

        # `add_scalar` would replace spaces and commas, and so merge tags that differ only in them.
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self.writer.file_writer.add_summary(Summary(value=scalars), step)

    def close(self) -> None:
        if self.writer:
            self.writer.close()


def _open_writer(path: Path, first_step: int) -> Any:
    with handle_write_errors(path):
        return import_optional("tensorboardX", "tensorboard").SummaryWriter(
            str(path.absolute()),  # a relative `s3:...` would be parsed as a bucket URL
            purge_step=first_step,  # hides events that a crashed run wrote after its checkpoint
            flush_secs=FLUSH_SECONDS,
            # File names have one-second resolution, so a fast resume could overwrite a file.
            filename_suffix=f".{len(list(path.glob('events.*'))):04}",
        )
