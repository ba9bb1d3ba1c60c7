"""Settings that choose the roles, and how many workers each has."""

from dataclasses import dataclass

from dynamo_mm.config.deployment import ROLES
from dynamo_mm.config.setting import setting
from dynamo_mm.config.values import whole
from dynamo_mm.errors import StartupError


@dataclass(frozen=True)
class Topology:
    workers: int | None = setting(
        None,
        whole(1),
        "workers that do every stage (default: 1)",
        flags=["--*", "--data-parallel-size"],
    )
    prefill: int | None = setting(None, whole(1), "prefill workers (default: 1 with --decode)")
    decode: int | None = setting(None, whole(1), "decode workers (default: 1 with --prefill)")
    encode: int = setting(0, whole(0), "workers that run only the tower")
    modality: str | None = setting(None, ("text", "multimodal"), "text refuses media")

    def __post_init__(self) -> None:
        if self.workers and (self.prefill or self.decode):
            raise StartupError(
                "--workers starts aggregated workers, so it cannot go with --prefill or --decode"
            )

    @property
    def counts(self) -> dict[str, int]:
        counts = {"encode": self.encode} if self.encode else {}
        if self.prefill or self.decode:
            return counts | {"prefill": self.prefill or 1, "decode": self.decode or 1}
        return counts | {"aggregated": self.workers or 1}

    def is_text_only(self, switch: bool) -> bool:
        text_only = switch or self.modality == "text"
        if text_only and self.modality == "multimodal":
            raise StartupError("--text-only contradicts --modality multimodal")
        if text_only and self.encode:
            raise StartupError("--encode starts workers for media, which --modality text refuses")
        return text_only

    def require_role(self, flag: str, role: str) -> None:
        if role not in ROLES:
            raise StartupError(f"{flag}: {role!r} is not a role; the roles are {', '.join(ROLES)}")
        if role not in self.counts:
            raise StartupError(f"{flag} is for {role} workers, but there are none")
