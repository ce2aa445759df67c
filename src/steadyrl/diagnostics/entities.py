"""The diagnostic rule on observations that look like entity sets."""

from steadyrl.diagnostics.fixes import Cause, RuleResult
from steadyrl.diagnostics.history import RunHistory
from steadyrl.spaces.entity_inference import format_entity_suggestion, suggest_entity_keys


def detect_unused_entities(history: RunHistory) -> RuleResult | None:
    """Detect a flat network that selects among the rows of an observation."""
    keys = suggest_entity_keys(history.spaces) if history.spaces else []
    # Fine-tuning keeps the architecture.
    if not (keys and history.is_underperforming) or history.config.run.start_from:
        return None
    return RuleResult(
        Cause.FLAT_ENTITIES,
        "The network must learn to score each row of the observation separately.",
        f"{format_entity_suggestion(keys)}.",
        {"entities": keys},
        "episode_return",
        history.get_step(-1),
    )
