"""The result of `check`, and its text and JSON forms."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class CheckMessage:
    """One message from `check`.

    Attributes:
        level: An error would stop training. A warning may slow it or make its results misleading.
        topic: What was checked, such as `"rewards"`.
        text: What was measured and, for a problem, how to fix it.
    """

    level: Literal["ok", "note", "warning", "error"]
    topic: str
    text: str


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`. `str` formats it as `steadyrl check` prints it.

    Attributes:
        env: The env's name.
        remarks: The messages of all checks.
        random_return: The mean return of a uniformly random policy. None if no episode ended, or
            after an error.
        step_seconds: The median duration of one env step. None after an error.
    """

    env: str
    remarks: tuple[CheckMessage, ...]
    random_return: float | None = None
    step_seconds: float | None = None

    @property
    def ok(self) -> bool:
        """Whether training can run, which means that no message is an error."""
        return all(message.level != "error" for message in self.remarks)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ok": self.ok}

    def __str__(self) -> str:
        lines = []
        for message in self.remarks:
            prefix = f"{message.level:<8} {message.topic:<13} "
            lines += textwrap.wrap(
                message.text, 100, initial_indent=prefix, subsequent_indent=" " * len(prefix)
            )
        warning_count = sum(message.level == "warning" for message in self.remarks)
        if not self.ok:
            verdict = "cannot be trained on yet"
        elif warning_count:
            noun = "warning" if warning_count == 1 else "warnings"
            verdict = f"can be trained on, with {warning_count} {noun}"
        else:
            verdict = "can be trained on"
        return "\n".join([*lines, "", f"{self.env} {verdict}."])
