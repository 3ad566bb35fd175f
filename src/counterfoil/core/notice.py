"""What people are told of, and which channel hears of it."""

from dataclasses import dataclass
from enum import StrEnum

from counterfoil.core.principal import OPERATOR

EVERY = "*"
# A reminder any sooner would come on the heels of the notice itself.
_SOONEST_REMINDER = 60


class NoticeKind(StrEnum):
    """The kinds of notice, in the order in which a digest lists them."""

    UNKNOWN = "unknown_effect"
    STUCK = "stuck_undo"
    DOUBTFUL = "doubtful_call"
    REMINDER = "reminder"
    APPROVAL = "approval"
    QUESTION = "question"


@dataclass(frozen=True)
class Notice:
    """Something that has begun to wait for a person. Its subject is an approval, a question or an effect."""

    kind: NoticeKind
    subject_id: str
    tenant: str
    role: str | None = None
    expires_at: float | None = None

    @property
    def audience(self) -> set[str]:
        """The roles that can open it and settle it. What names no role is open only to its own user and operators."""
        return {self.role or OPERATOR} | ({OPERATOR} if self.kind == NoticeKind.DOUBTFUL else set())


@dataclass(frozen=True)
class Route:
    """What one channel is told of. Each list may be `[EVERY]`."""

    tenants: list[str]
    roles: list[str]
    kinds: list[str]
    remind: float
    """How many seconds before an approval expires."""

    def covers(self, tenant: str) -> bool:
        return not {EVERY, tenant}.isdisjoint(self.tenants)

    def schedule(self, notice: Notice, now: float) -> dict[NoticeKind, float]:
        """Return what the channel is to be told of the notice's subject, and from when."""
        if not self.covers(notice.tenant) or {EVERY, *notice.audience}.isdisjoint(self.roles):
            return {}
        times = {notice.kind: now}
        if notice.expires_at is not None:
            reminder = max(notice.expires_at - self.remind, (now + notice.expires_at) / 2)
            times |= {NoticeKind.REMINDER: reminder} if reminder >= now + _SOONEST_REMINDER else {}
        return {kind: at for kind, at in times.items() if not {EVERY, kind}.isdisjoint(self.kinds)}
