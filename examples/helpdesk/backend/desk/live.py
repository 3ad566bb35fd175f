"""The browser's WebSocket. It says only which ticket changed, so the REST API alone decides who reads what."""

from typing import Any, Literal
from urllib.parse import urlsplit

from asgiref.sync import async_to_sync
from channels.layers import get_channel_layer
from chanx.channels.websocket import AsyncJsonWebsocketConsumer
from chanx.core.decorators import channel
from chanx.messages.base import BaseMessage
from pydantic import BaseModel

from desk.models import Ticket


class Listening(BaseMessage):
    """Every change from now on is announced. Read again what may have changed before."""

    action: Literal["listening"] = "listening"
    payload: None = None


class Change(BaseModel):
    ticket: int
    has_new_state: bool


class TicketChanged(BaseMessage):
    action: Literal["ticket_changed"] = "ticket_changed"
    payload: Change


@channel(name="desk", description="Changes to the tickets that the user may read.")
class DeskConsumer(AsyncJsonWebsocketConsumer[TicketChanged]):
    passthrough_events = [TicketChanged]  # noqa: RUF012
    emits = [Listening]  # noqa: RUF012

    async def websocket_connect(self, message: Any) -> None:
        # A browser sends its cookies whichever page connects. Channels' own check would let in any port of this host.
        headers = dict(self.scope["headers"])
        is_ours = urlsplit(headers.get(b"origin", b"").decode("latin1")).netloc == headers[b"host"].decode("latin1")
        if is_ours and self.scope["user"].is_authenticated:
            await super().websocket_connect(message)
        else:
            await self.close()

    async def post_authentication(self) -> None:
        user = self.scope["user"]
        await self.join_group(f"staff.{user.tenant}" if user.is_staff else f"customer.{user.pk}")
        await self.join_group(f"session.{self.scope['session'].session_key}")
        await self.send_message(Listening())

    async def session_ended(self, message: Any) -> None:
        await self.close()


def hang_up(session_key: str | None) -> None:
    """Close the sockets of a session that has ended. Each of its tabs then asks who is logged in."""
    async_to_sync(get_channel_layer().group_send)(f"session.{session_key}", {"type": "session.ended"})


class Announcer:
    """Tells the browsers of a ticket's changes. Most of the agent's events change nothing that a page shows."""

    _state: str | None = None
    _entries = 0

    async def tell(self, ticket: Ticket) -> None:
        entries = await ticket.entries.acount()
        if (ticket.state, entries) != (self._state, self._entries):
            change = Change(ticket=ticket.pk, has_new_state=ticket.state != self._state)
            groups = [f"staff.{ticket.customer.tenant}", f"customer.{ticket.customer.pk}"]
            await DeskConsumer.broadcast_event(TicketChanged(payload=change), groups)
            self._state, self._entries = ticket.state, entries
