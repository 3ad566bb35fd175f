"""Replies whose price is more than their tokens, as each API words them, and a server that gives one."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from genai_prices import extract_usage

from counterfoil.testing import Reply
from counterfoil.testing.replies import APIS

_PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}
_FLAVORS = {"chat": ("openai", "chat"), "responses": ("openai", "responses")}
ANSWER = {"urgency": 1}


@dataclass(frozen=True)
class Bill:
    api: str
    model: str
    usage: dict
    fields: dict = field(default_factory=dict)
    """Of the response, beside `usage`."""
    terms: dict = field(default_factory=dict)
    searches: int = 0
    """Those that `usage` does not count."""

    def body(self, request):
        if self.api == "google":
            return self._of_google()
        body = APIS[_PATHS[self.api]][0](1, request, Reply(data=ANSWER)) | {"usage": self.usage, **self.fields}
        actions = [{"type": "search", "query": "x"}] * self.searches + [{"type": "open_page", "url": "http://x.test"}]
        for at, action in enumerate(actions if self.searches else ()):
            body["output"].append(
                {"type": "web_search_call", "id": f"ws_{at}", "status": "completed", "action": action}
            )
        return body

    def _of_google(self):
        candidate = {"content": {"role": "model", "parts": [{"text": json.dumps(ANSWER)}]}, "finishReason": "STOP"}
        if self.searches:
            source = {"web": {"uri": "http://x.test", "title": "X"}}
            candidate["groundingMetadata"] = {"webSearchQueries": ["a", "b"], "groundingChunks": [source]}
        return {"candidates": [candidate], "usageMetadata": self.usage, "modelVersion": self.model}

    def events(self, body):
        if self.api == "google":
            opening = {"candidates": [{"content": {"role": "model", "parts": [{"text": " "}]}}]}
            opening["usageMetadata"] = {"promptTokenCount": self.usage["promptTokenCount"]}
            return [f"data: {json.dumps(it)}\n\n" for it in (opening, body)]
        return [_as_anthropic_sends(event) for event in APIS[_PATHS[self.api]][1](body)]

    def price(self):
        """What `genai-prices` makes of the reply itself."""
        provider, flavor = _FLAVORS.get(self.api, (self.api, "default"))
        found = extract_usage(self.body({"model": self.model}), provider_id=provider, api_flavor=flavor)
        if self.searches:
            found.usage.web_searches = self.searches
        return Decimal(found.calc_price(price_context=self.terms).total_price)


def _as_anthropic_sends(event):
    """Only the first event has the kinds of cache write and the speed, and only the last has the searches."""
    head, _, data = event.partition("data: ")
    if "message_start" in head:
        (data := json.loads(data))["message"]["usage"].pop("server_tool_use", None)
    elif "message_delta" in head:
        data = json.loads(data)
        data["usage"] = {name: it for name, it in data["usage"].items() if name not in ("cache_creation", "speed")}
    else:
        return event
    return f"{head}data: {json.dumps(data)}\n\n"


@contextmanager
def serving(bill):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body, streams = bill.body(request), request.get("stream") or "stream" in self.path
            data = "".join(bill.events(body) if streams else json.dumps(body)).encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
            self.send_header("Content-Length", str(len(data)))
            if bill.api == "google" and bill.terms:
                self.send_header("x-gemini-service-tier", bill.terms["service_tier"])
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def _claude(model="claude-sonnet-4-5", terms=None, *, five_minutes=0, hour=0, **usage):
    writes = {"ephemeral_5m_input_tokens": five_minutes, "ephemeral_1h_input_tokens": hour}
    plain = {"input_tokens": 0, "output_tokens": 0, "cache_read_input_tokens": 0}
    written = {"cache_creation_input_tokens": five_minutes + hour, "cache_creation": writes}
    return Bill("anthropic", model, plain | written | usage, terms=terms or {})


def _gpt(api, model="gpt-5", tier=None, *, heard=None, said=None, searches=0, **fields):
    inputs, outputs = ("prompt_tokens", "completion_tokens") if api == "chat" else ("input_tokens", "output_tokens")
    usage = {inputs: 10_000, outputs: 2_000, "total_tokens": 12_000}
    usage[f"{inputs}_details"] = heard or {"cached_tokens": 4_000}
    usage[f"{outputs}_details"] = said or {"reasoning_tokens": 500}
    terms = {"service_tier": tier} if tier else {}
    return Bill(api, model, usage, fields | terms, terms, searches)


def _gemini(model="gemini-2.5-flash", *, heard="TEXT", said="TEXT", **more):
    usage = {"promptTokenCount": 10_000, "candidatesTokenCount": 1_290, "totalTokenCount": 11_290}
    usage["promptTokensDetails"] = [{"modality": heard, "tokenCount": 10_000}]
    usage["candidatesTokensDetails"] = [{"modality": said, "tokenCount": 1_290}]
    return Bill("google", model, usage, **more)


BILLS = {
    "5-minute writes": _claude(five_minutes=100_000),
    "1-hour writes": _claude(hour=100_000),
    "mixed writes": _claude(five_minutes=300, hour=700, input_tokens=9, cache_read_input_tokens=80, output_tokens=5),
    "searches": _claude(input_tokens=9, server_tool_use={"web_search_requests": 3, "web_fetch_requests": 0}),
    "fast mode": _claude("claude-opus-4-8", {"speed": "fast"}, input_tokens=900, output_tokens=50, speed="fast"),
    **{f"{api} {tier}": _gpt(api, tier=tier) for api in ("chat", "responses") for tier in ("flex", "priority", "fast")},
    "audio": _gpt("chat", "gpt-audio", heard={"audio_tokens": 9_000}, said={"audio_tokens": 1_500}),
    "responses searches": _gpt("responses", searches=2),
    "gemini audio": _gemini("gemini-3.1-flash-lite", heard="AUDIO"),
    "gemini image": _gemini("gemini-2.5-flash-image", said="IMAGE"),
    "gemini priority": _gemini("gemini-4-neon", terms={"service_tier": "priority"}),
    "gemini 2 grounding": _gemini(searches=1),
    "gemini 3 grounding": _gemini("gemini-3-flash-preview", searches=2),
}
