"""The tables and their records. Times are seconds since the epoch, by the database's clock."""

# ruff: noqa: F403
from counterfoil.store.schema.approvals_and_waits import *
from counterfoil.store.schema.callbacks import *
from counterfoil.store.schema.columns import *
from counterfoil.store.schema.effects_and_calls import *
from counterfoil.store.schema.encryption import *
from counterfoil.store.schema.events_and_spans import *
from counterfoil.store.schema.graph_state import *
from counterfoil.store.schema.server import *
from counterfoil.store.schema.threads_and_runs import *
from counterfoil.store.schema.timers_and_signals import *
from counterfoil.store.schema.undoing import *
