"""Race coding agents on one task; your tests pick the winner."""

import importlib

# Loaded on first use, since the merge guard and the CLI import this package and must start fast.
# __init__.pyi lists the same names for type checkers.
_EXPORTS = {
    "api": [
        "abort_speculation",
        "built_in_agents",
        "check_integration",
        "clean_speculations",
        "compare_candidates",
        "continue_candidate",
        "diagnose",
        "dry_run",
        "hook_status",
        "init_project",
        "install_hook",
        "list_speculations",
        "open_worktree",
        "pick_candidate",
        "read_log",
        "recover_speculation",
        "render_report",
        "resume_speculation",
        "run_batch",
        "run_in_candidate",
        "show_speculation",
        "speculate",
        "speculation_stats",
        "trust_checkout",
        "uninstall_hook",
        "validate_candidate",
        "watch_speculation",
        "write_report",
    ],
    "agents.protocol": ["Agent", "Launch", "Transcript"],
    "engine.plan": ["CommandResult", "Evaluation", "SandboxHandle"],
    "errors": ["SpeculateError"],
    "operations.validate": ["Validated"],
    "operations.batch.result": ["BatchResult", "TaskEvent"],
    "operations.diff": ["Comparison"],
    "operations.doctor": ["Finding"],
    "operations.list": ["RaceSummary"],
    "operations.stats": ["AgentStats", "Stats"],
    "race.events": [
        "ActivityEvent",
        "CandidateEvent",
        "Event",
        "ProgressEvent",
        "RaceEvent",
        "ResultEvent",
    ],
    "race.options": ["Budget", "Price", "SandboxOptions"],
    "race.result": [
        "AgentResult",
        "BaselineCheck",
        "Candidate",
        "Changes",
        "Commit",
        "Host",
        "HostSnapshot",
        "Integration",
        "Judgement",
        "Parent",
        "Quota",
        "Review",
        "RivalTests",
        "SpeculationResult",
        "Tokens",
        "Uncommitted",
        "Usage",
    ],
    "repo.hooks": ["HookStatus"],
    "sandboxes.host": ["HostProvider"],
    "sandboxes.podman.provider": ["PodmanProvider"],
    "sandboxes.protocol": [
        "AttachableSandbox",
        "ConfigurableProvider",
        "ListeningSandbox",
        "Mount",
        "Platform",
        "Policy",
        "Provider",
        "RecoverableProvider",
        "Sandbox",
        "SandboxSpec",
        "ServingSandbox",
    ],
    "settings": ["CandidateSpec"],
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> object:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
