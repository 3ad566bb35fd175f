import asyncio
import logging
import os
import socket
from argparse import ArgumentParser
from typing import Any

import structlog
import uvicorn
from desk import relay, tracing
from desk.models import User
from django.conf import settings
from django.contrib.auth.hashers import make_password
from django.core.management import BaseCommand, call_command

DEMO_USERS = [
    ("alice", "acme", False),
    ("bob", "acme", False),
    ("sam", "acme", True),
    ("sue", "acme", True),
    ("gina", "globex", False),
    ("tom", "globex", True),
]


class Command(BaseCommand):
    help = "Migrate, add the demo users if there are no users, and serve on loopback with the relay alongside."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--port", type=int, default=0)

    def handle(self, *, port: int, **_: Any) -> None:
        call_command("migrate", verbosity=0)
        if not User.objects.exists():
            add_demo_users(os.environ["HELPDESK_PASSWORD"])
        tracing.set_up()
        structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))  # chanx's log
        with socket.create_server(("127.0.0.1", port)) as listener:
            print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
            asyncio.run(serve(listener))


def add_demo_users(password: str) -> None:
    hashed = make_password(password)
    User.objects.bulk_create(
        User(
            username=name,
            first_name=name.title(),
            email=f"{name}@{tenant}.example",
            password=hashed,
            tenant=tenant,
            is_staff=is_staff,
        )
        for name, tenant, is_staff in DEMO_USERS
    )


async def serve(listener: socket.socket) -> None:
    application = ":".join(settings.ASGI_APPLICATION.rsplit(".", 1))
    config = uvicorn.Config(application, lifespan="off", log_level="warning", timeout_graceful_shutdown=5)
    async with asyncio.TaskGroup() as group:
        relaying = group.create_task(relay.run())
        await uvicorn.Server(config).serve([listener])
        relaying.cancel()
