"""The order of the diagnostic rules, and which rules suppress which."""

from steadyrl.diagnostics import actor, critic, entities, returns, targets, validation
from steadyrl.diagnostics.fixes import DiagnosticRule, RuleResult
from steadyrl.diagnostics.history import RunHistory

MIN_ROWS = 8  # rows of metrics.csv that the rules on training metrics need
# Root causes precede their symptoms, so the first finding has the command to try first.
RULES: tuple[DiagnosticRule, ...] = (
    critic.detect_critic_divergence,
    actor.detect_large_updates,
    actor.detect_small_updates,
    actor.detect_entropy_collapse,
    critic.detect_misconfigured_critic,
    critic.detect_partial_observability,
    actor.detect_saturation,
    returns.detect_no_episode,
    returns.detect_no_reward,
    returns.detect_collapse,
    validation.detect_overfitting,
    entities.detect_unused_entities,
    returns.detect_short_horizon,
    returns.detect_greedy_gap,
    returns.detect_no_learning,
    validation.detect_random_level_score,
    returns.detect_ongoing_improvement,
)
# If a key matches, its values detect only symptoms of it, and would suggest the wrong fix.
SUPPRESSED_RULES: dict[DiagnosticRule, tuple[DiagnosticRule, ...]] = {
    critic.detect_critic_divergence: (
        critic.detect_misconfigured_critic,
        critic.detect_partial_observability,
        actor.detect_small_updates,
        returns.detect_greedy_gap,
    ),
    critic.detect_misconfigured_critic: (critic.detect_partial_observability,),
    actor.detect_small_updates: (returns.detect_greedy_gap,),
    actor.detect_entropy_collapse: (returns.detect_greedy_gap,),
    returns.detect_no_reward: (
        critic.detect_partial_observability,
        actor.detect_small_updates,
        returns.detect_greedy_gap,
        returns.detect_no_learning,
        validation.detect_random_level_score,
    ),
    returns.detect_no_episode: (
        critic.detect_partial_observability,
        returns.detect_no_reward,
        validation.detect_random_level_score,
    ),
    returns.detect_ongoing_improvement: (returns.detect_greedy_gap,),
}
# These compare returns, which a constraint is meant to lower.
UNCONSTRAINED_RULES = (
    returns.detect_collapse,
    returns.detect_greedy_gap,
    returns.detect_no_learning,
    validation.detect_random_level_score,
)


def apply_rules(history: RunHistory) -> list[RuleResult]:
    """Return the results of the rules that match one seed and are not suppressed, in rule order."""
    violation = targets.detect_cost_violation(history)
    results = [
        violation,
        *_apply_training_rules(history),
        targets.detect_unbeaten_baseline(history),
    ]
    return [result for result in results if result]


def _apply_training_rules(history: RunHistory) -> list[RuleResult]:
    # A run that solved its task without a collapse needs no fix, however unusual its metrics.
    if not len(history) or (history.is_solved and not history.collapse):
        return []
    if history.summary.get("eval_timed_out") and len(history) < MIN_ROWS:
        return []  # the only evidence would be evaluation episodes that the timeout truncated
    rules = RULES if len(history) >= MIN_ROWS else (validation.detect_random_level_score,)
    if history.settings.cost_limits:
        rules = tuple(rule for rule in rules if rule not in UNCONSTRAINED_RULES)
    results = {rule: result for rule in rules if (result := rule(history))}
    for rule in results.keys() & SUPPRESSED_RULES.keys():
        for suppressed_rule in SUPPRESSED_RULES[rule]:
            results.pop(suppressed_rule, None)
    if len(results) > 1:  # more steps would not fix the other findings
        results.pop(returns.detect_ongoing_improvement, None)
    return list(results.values())
