"""chanx's names, loaded for FastAPI.

If `$DJANGO_SETTINGS_MODULE` is set when it is first imported, chanx takes its settings from Django, and fails without
Django Channels. A graph that only uses Django's models has that variable, but not Channels.
"""

import os
from importlib.util import find_spec

_DJANGO = "DJANGO_SETTINGS_MODULE"
_hidden = {_DJANGO: os.environ.pop(_DJANGO)} if _DJANGO in os.environ and find_spec("channels") is None else {}
try:
    from chanx.asyncapi.generator import AsyncAPIGenerator
    from chanx.asyncapi.type_defs import normalize_discriminators
    from chanx.core.decorators import channel, ws_handler
    from chanx.core.envelope import current_ref
    from chanx.fast_channels.websocket import AsyncJsonWebsocketConsumer
    from chanx.messages.base import BaseMessage
    from chanx.routing.discovery import RouteInfo
finally:
    os.environ.update(_hidden)

__all__ = [
    "AsyncAPIGenerator",
    "AsyncJsonWebsocketConsumer",
    "BaseMessage",
    "RouteInfo",
    "channel",
    "current_ref",
    "normalize_discriminators",
    "ws_handler",
]
