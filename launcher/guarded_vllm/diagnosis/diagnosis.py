"""What went wrong."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

Category = Literal[
    "kernel_fault",
    "graph_capture",
    "compile",
    "collective",
    "device_lost",
    "out_of_memory",
    "kv_cache",
    "device_busy",
    "hang",
    "wrong_answers",
    "engine_bug",
    "unexplained",
    "host_resources",
    "config",
    "model",
    "install",
    "none",
]

GUARD_DIED = "guard-died"
HOOK_FAILED = "resume-hook-failed"


@dataclass(frozen=True)
class Diagnosis:
    """It is stored with learned remedies and incidents, so a new field needs a default."""

    category: Category
    signature: str
    explanation: str = ""
    advice: str = ""
    evidence: str | None = None
    line: int | None = None
    names: tuple[str, ...] = ()
    """The remedies for the features that the error names, which proves them to be in use."""
    remedies: tuple[str, ...] = ()
    """Remedies to try before the category's own."""
    only_these: bool = False
    passing: bool = False
    """The cause may go away by itself."""
    numbers: dict[str, float] = field(default_factory=dict)
    in_use: tuple[str, ...] = ()
    """The remedies for the features that the start-up lines showed in use."""
    from_outside: bool = False
    """A signal from outside caused it, so it is nobody's fault."""
    node: str = ""
    """In a launch on several nodes, this names the one that showed the cause."""
    cache_folders: tuple[str, ...] = ()
    """A failure to compile may come from damage in these folders of vLLM's compile cache."""

    @property
    def manner(self) -> str:
        """Two deaths came the same way if they share this: the signature and the exception's type."""
        raised = re.match(r"[\w.]*(Error|Exception)\b", self.evidence or "")
        return f"{self.signature} {raised[0]}" if raised else self.signature

    def on_a_busy_device(self, missing_memory: str) -> "Diagnosis":
        """A lack of memory is not the launch's fault where it started with less than before."""
        if self.category not in ("out_of_memory", "kv_cache"):
            return self
        explanation = f"It started with less memory than before: {missing_memory}."
        return replace(
            self, category="device_busy", explanation=explanation, passing=True, remedies=(), names=()
        )
