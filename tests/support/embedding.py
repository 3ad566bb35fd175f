"""A small embedding model, OpenAI's service for it, and a way to reach the store of a run."""

import json
import math
import random
import re
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiktoken
from langgraph.config import get_store

from counterfoil.graph.memory_search import SAMPLE
from tests.support.agents import ALICE, pipeline

DIMS = 48
FACTS = {"allergy": "allergic to peanuts", "city": "lives in Oslo", "pet": "has a cat", "job": "works as a nurse"}

on_every_database = pytest.mark.parametrize("db", ["sqlite", "postgres", "pgvector"], indirect=True)


@cache
def _word(word, model):
    draw = random.Random(f"{model} {word}")
    return [draw.gauss() for _ in range(DIMS)]


def embed(texts, model="first"):
    """Texts that share words are near each other. Two models' vectors have nothing in common."""
    words = ([_word(it, model) for it in re.findall(r"\w+", text.lower()) or [""]] for text in texts)
    sums = (list(map(sum, zip(*some, strict=True))) for some in words)
    return [[number / math.hypot(*vector) for number in vector] for vector in sums]


INDEX = {"embed": embed, "dims": DIMS}


class Model:
    """Keeps the texts that it is given, and passes them to `answer`."""

    def __init__(self, answer=embed):
        self.answer, self.texts = answer, []

    def __call__(self, texts):
        self.texts += [text for text in texts if text != SAMPLE]
        return self.answer(texts)


def remember(store, namespace=("ann",)):
    for key, text in FACTS.items():
        store.put(namespace, key, {"text": text})


def recall(store, query="peanuts", namespace=("ann",), limit=1, **options):
    return [item.key for item in store.search(namespace, query=query, limit=limit, **options)]


@contextmanager
def through(make_app, by=ALICE):
    """Gives a function that calls another with the store of a run, and passes on what that returns or raises."""
    jobs, outcomes = [], []

    def node(_):
        try:
            outcomes.append(jobs.pop()(get_store()))
        except Exception as error:
            outcomes.append(error)

    def within(job, by=by):
        jobs.append(job)
        assert app.start({"log": []}, by=by).status == "succeeded"
        if isinstance(outcomes[-1], Exception):
            raise outcomes[-1]
        return outcomes[-1]

    with make_app(pipeline(node)) as app:
        within.app = app
        yield within


def tokenise_by_bytes():
    """OpenAI's client would download its vocabulary. Call this in the process that has the client."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r"[\s\S]", mergeable_ranks=ranks, special_tokens={})
    tiktoken.encoding_for_model = lambda _: encoding


@contextmanager
def openai_service(model):
    """Serves `/v1/embeddings`, and gives the variables that lead a client there. What `model` raises is a 400."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            try:
                vectors = model([bytes(tokens).decode() for tokens in request["input"]])
                status, reply = 200, {"data": [{"index": at, "embedding": it} for at, it in enumerate(vectors)]}
            except Exception as error:
                status, reply = 400, {"error": {"message": str(error)}}
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "OPENAI_API_KEY": "test"}
        finally:
            server.shutdown()
