"""Recognising an embedding model, so that a query is never compared with another model's vectors.

A name is not enough, since a function keeps its name when it is pointed at another model. So a model is also known by
the vector that it gives one fixed text.
"""

from sqlalchemy import select

from counterfoil.core.values import digest
from counterfoil.store.db import pgvector
from counterfoil.store.db.transaction import Tx
from counterfoil.store.schema import EmbedderRecord, embedders
from counterfoil.store.state import vectors

# Services round differently from call to call, by far less than this allows.
_SAME = 0.99


def identify(tx: Tx, name: str, sample: bytes) -> str:
    """Return the id of the model with this name and sample vector, and record the model if it is new."""
    pgvector.enable(tx)
    name = digest(name, len(sample))
    known = tx.records(EmbedderRecord, select(embedders).where(embedders.c.name == name).order_by(embedders.c.number))
    cosines = vectors.scores(sample, [it.sample for it in known])
    first = next((it for it, cosine in zip(known, cosines, strict=True) if cosine > _SAME or it.sample == sample), None)
    if first is None:  # Of two processes that meet a model at once, one loses the number and tries again.
        first = tx.insert(embedders, name=name, number=len(known), sample=sample)
    return digest(name, first.sample.hex())
