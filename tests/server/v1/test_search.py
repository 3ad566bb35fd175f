"""Searching the ledger and the runs, on both databases, with and without encryption."""

import unicodedata
from typing import Any

import pytest

from counterfoil import Principal, effect
from counterfoil.store.encryption import cipher
from tests.support.agents import pipeline

LETTERS_OF_AN_ID = "0000a2a2-0000-4000-8000-00000000a2a2"
DETAILS = {
    "order": "A2",
    "nested": {"lines": [{"sku-9": 1299.5}], "gift": True},
    "percent": "100% sure",
    "underscore": "snake_case",
    "lookalike": "100 or so sure, snake-case",
    "quotes": 'O\'Brien said "no" in C:\\temp',
    "accents": "Zoë MÜLLER, 東京 🎁",
    "decomposed": unicodedata.normalize("NFD", "Renée"),
    "greek": "ΟΔΟΣΤΡΩΜΑ",
    "uuid": LETTERS_OF_AN_ID,
}
FOUND = {
    "A2": ["order"],
    "a2": ["order"],
    "1299.5": ["nested"],
    "1299.50": ["nested"],
    "1299,5": ["nested"],
    "1299.05": [],
    "SKU-9": ["nested"],
    "1299.50  sku-9 refund": ["nested"],
    "sku-9 müller": [],
    "o\u2019brien \u201cno\u201d": ["quotes"],
    "%": ["percent"],
    "100% s": ["percent"],
    "e_c": ["underscore"],
    "'": ["quotes"],
    '"': ["quotes"],
    'said "NO"': ["quotes"],
    "\\": ["quotes"],
    "c:\\temp": ["quotes"],
    "ZOË müller": ["accents"],
    "東京": ["accents"],
    "🎁": ["accents"],
    "renée": ["decomposed"],
    "ΟΔΟΣ": ["greek"],
    LETTERS_OF_AN_ID: ["uuid"],
    "key/quo": ["quotes"],
    "zoë.approves": ["percent"],
    "ticket-ü": ["greek"],
    "REFUND": sorted(DETAILS),
    # Names of arguments, and what JSON has made of the values.
    **{text: [] for text in ("detail", "true", "u00", "{", "null")},
}


def build():
    @effect(key="key/{case}", approve=lambda case, detail: case == "percent")
    def refund(case: str, detail: Any) -> None:
        pass

    return pipeline(("pay", lambda state: {"log": [refund(state["log"][0], DETAILS[state["log"][0]])]}))


@pytest.mark.parametrize("is_encrypted", [False, True], ids=["plain", "encrypted"])
def test_what_a_search_finds(db, make_app, serve, monkeypatch, is_encrypted):
    env = {cipher.VARIABLE: cipher.new_key()} if is_encrypted else {}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    app, threads = make_app(build()), {"greek": "Ticket-Ü7", "uuid": LETTERS_OF_AN_ID}
    runs = {case: app.start({"log": [case]}, thread=threads.get(case)) for case in DETAILS}
    app.approve(runs["percent"].approvals[0].id, by=Principal("Zoë.Approves", roles={"operator", "approver"}))
    app.start({"log": ["order"]}, by=Principal("stranger", tenant="elsewhere"))
    http = serve(build, env=env).http()

    def page(path, text, **more):
        return http.get(path, params={"search": text, **more}).raise_for_status().json()

    def found(text):
        return sorted(it["arguments"]["case"] for it in page("/v1/effects", text)["items"])

    assert {text: found(text) for text in FOUND} == FOUND
    [sent] = runs["order"].effects
    for id in (sent.id, sent.run_id, sent.idempotency_key):
        assert [found(text) for text in (id, id[:8].upper(), id[:7], id[1:])] == [["order"], ["order"], [], []]

    first = page("/v1/effects", "100", limit=1)
    second = page("/v1/effects", "100", limit=1, cursor=first["next"])
    assert [it["arguments"]["case"] for it in first["items"] + second["items"]] == ["lookalike", "percent"]
    for text, cases in [("a2", []), ("ticket-ü", ["greek"]), (sent.run_id[:8], ["order"]), ("0000a2a2", ["uuid"])]:
        assert [it["id"] for it in page("/v1/runs", text)["items"]] == [runs[case].id for case in cases]
