"""Writes a case's program as a Python module. The text that is run is the text that is shown."""

import re
from collections.abc import Iterable

from conformance.programs.model import Case, Effect, Loop, Part, Program, Step, Trip
from conformance.programs.trips import source as trips

# Each is written only where the program uses one of the names that it gives.
_IMPORTS = {
    "asyncio": "import asyncio",
    "operator": "import operator",
    "os": "import os",
    "time": "import time",
    "uuid": "import uuid",
    "datetime": "from datetime import datetime",
    "Decimal": "from decimal import Decimal",
    "TypedDict": "from typing import Annotated, TypedDict",
    "ContextThreadPoolExecutor": "from langchain_core.runnables.config import ContextThreadPoolExecutor",
    "entrypoint|task": "from langgraph.func import entrypoint, task",
    "StateGraph": "from langgraph.graph import START, StateGraph",
    "RetryPolicy|Send|interrupt": "from langgraph.types import RetryPolicy, Send, interrupt",
    "Service": "from conformance.programs.service import Service",
    "delay|due|price": "from conformance.programs.values import delay, due, price",
    "effect": "from counterfoil import Declined, effect",
    "Agency": "from conformance.programs.trips.agency import Agency",
    "TimedOut|undoes": "from counterfoil import TimedOut, asleep, aundo, await_for, current, sleep, undo, wait_for",
    "ScriptedModel": "from counterfoil.testing import ScriptedModel",
}
_TYPES = {
    "text": "str",
    "address": "str",
    "set": "set[str]",
    "mapping": "dict[str, int]",
    "instant": "datetime",
    "decimal": "Decimal",
}
_ADDRESSES = ('f"{to}@example.com"', 'f"{to.title()}@Example.com"', 'f"{to}@example.com "')
_TEXTS = {"fixed": '"Hello"', "clock": 'f"Hello at {time.time()}"', "pid": 'f"Hello from worker {os.getpid()}"'}
_MODEL = 'model = ScriptedModel(script=lambda messages: f"Hello, with draft {uuid.uuid4().hex[:8]}")'
_RETRY = "retry_policy=RetryPolicy(initial_interval=0.01, jitter=False, max_attempts=10)"
_STATE = "class State(TypedDict):\n    visited: Annotated[list[str], operator.add]"
_RECIPIENT = "class Recipient(TypedDict):\n    to: str"


def render(case: Case) -> str:
    program = case.program
    head = [f"service = Service(__file__, mishaps={dict(case.mishaps)})"]
    if program.trips:
        dedupes, accepts = program.trip_effects.recovery == "dedupe", program.trip_effects.is_accepted
        head += [f"agency = Agency(__file__, {dict(case.trip_luck.mishaps)}, {dedupes=}, {accepts=})"]
    head += [_MODEL] * any(loop.text == "model" for loop in program.loops)
    body = "\n\n\n".join(["\n".join(head), *_Writer(program).blocks()])
    imports = [line for names, line in _IMPORTS.items() if re.search(rf"\b({names})\b", body)]
    return "\n".join(imports) + f"\n\n{body}\n"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _people(loop: Loop) -> str:
    names = ", ".join(f'"{to}"' for to in loop.people)
    query = f'service.not_yet("{loop.effect.name}", [{names}])'
    return {"list": f"[{names}]", "set": f"{{{names}}}", "query": query}[loop.source]


def _detail(loop: Loop) -> str:
    return {
        "text": 'f"order of {to}"',
        "address": _ADDRESSES[loop.spelling],
        "set": '{to, "sales", "audit", "legal"}',
        "mapping": '{name: len(name) for name in {to, "sales", "audit", "legal"}}',
        "instant": f"due(to, {loop.spelling})",
        "decimal": f"price(to, {loop.spelling})",
    }[loop.effect.detail]


def _sent_to(step: Step) -> str | None:
    """Return the items for each of which a `Send` runs this step, or None if none does."""
    if isinstance(step, Trip):
        return str(step.names) if step.branches else None
    return _people(step) if isinstance(step, Loop) and step.runner == "Send" else None


def _retry(*parts: Part) -> list[str]:
    return [_RETRY] * any(part.has_hiccup for part in parts)


class _Writer:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._def, self._await = ("async def", "await ") if program.is_async else ("def", "")
        self._blocks: list[str] = []
        self._loops = 0

    def blocks(self) -> list[str]:
        """Return the module's definitions, of which the last is `graph`."""
        program = self._program
        for effect in dict.fromkeys(loop.effect for loop in program.loops):
            self._write_effect(effect)
        if program.trips:
            self._blocks += trips.effects(program.trip_effects, program.is_async)
            self._blocks += [trips.in_task(program.is_async)] * any(trip.books_in_tasks for trip in program.trips)
        self._blocks += [_STATE, *[_RECIPIENT] * any(loop.runner == "subgraphs" for loop in program.loops)]
        parts = {f"part_{number}": part for number, part in enumerate(program.parts, 1)}
        if program.layout == "entrypoint":
            self._write_entrypoint(parts)
        else:
            self._write_graph(parts)
        return self._blocks

    def _write_function(self, signature: str, body: list[str], decorator: str | None = None) -> None:
        self._blocks.append("\n".join([*filter(None, [decorator]), f"{self._def} {signature}:", *_indented(body)]))

    def _result(self, future: str) -> str:
        return f"await {future}" if self._program.is_async else f"{future}.result()"

    def _invoke(self, graph: str) -> str:
        return f"await {graph}.ainvoke" if self._program.is_async else f"{graph}.invoke"

    def _write_subgraph(self, name: str, state: str, nodes: list[str]) -> None:
        sequence = f"StateGraph({state}).add_sequence([{', '.join(nodes)}])"
        self._blocks.append(f'{name} = {sequence}.add_edge(START, "{nodes[0]}").compile()')

    def _write_effect(self, effect: Effect) -> None:
        options = [
            {None: "key=None", "template": 'key="{detail}"', "function": "key=lambda detail: detail"}[effect.key]
        ]
        options += ["approve=True"] * effect.approve
        options += {None: [], "lookup": ["lookup=service.lookup"], "dedupe": ['dedupe_window="1h"']}[effect.recovery]
        keyword, dedupe = "def" if effect.in_thread else self._def, ", dedupe=True" * (effect.recovery == "dedupe")
        self._blocks.append(
            f"@effect({', '.join(options)})\n"
            f"{keyword} {effect.name}(to: str, detail: {_TYPES[effect.detail]}, text: str) -> str:\n"
            f'    return service.send("{effect.name}", to, text{dedupe})'
        )

    def _write_call(self, loop: Loop) -> str:
        """Write the function that a loop calls for each person, and return its name."""
        self._loops += 1
        effect, name = loop.effect.name, f"{loop.effect.name}_{self._loops}"
        body = []
        if loop.runner not in ("for", "subgraphs"):
            body.append("await asyncio.sleep(delay(to))" if self._program.is_async else "time.sleep(delay(to))")
        draft = (
            '(await model.ainvoke(f"Write to {to}"))' if self._program.is_async else 'model.invoke(f"Write to {to}")'
        )
        body.append(f"text = {draft}.text" if loop.text == "model" else f"text = {_TEXTS[loop.text]}")
        opening = f"asyncio.to_thread({effect}, " if loop.effect.in_thread else f"{effect}("
        call = [
            f"receipt = {self._await}{opening}to, {_detail(loop)}, text)",
            f'service.note_done("{effect}", to, receipt)',
        ]
        if loop.catches:
            handler = [f"except {loop.catches} as error:", f'    service.note_error("{effect}", to, error)']
            call = ["try:", *_indented(call), *handler]
        self._write_function(f"{name}(to)", body + call, "@task" if loop.runner == "tasks" else None)
        return name

    def _loop_lines(self, loop: Loop) -> list[str]:
        call, people = self._write_call(loop), _people(loop)
        if loop.runner == "subgraphs":
            self._write_function(f"{call}_node(state)", [f'{self._await}{call}(state["to"])'])
            self._write_subgraph(f"{call}_graph", "Recipient", [f"{call}_node"])
        return {
            "for": [f"for to in {people}:", f"    {self._await}{call}(to)"],
            "gather": [f"await asyncio.gather(*({call}(to) for to in {people}))"],
            "semaphore": [
                "slots = asyncio.Semaphore(2)",
                "async def in_turn(to):",
                "    async with slots:",
                f"        await {call}(to)",
                f"await asyncio.gather(*(in_turn(to) for to in {people}))",
            ],
            "pool": ["with ContextThreadPoolExecutor(3) as pool:", f"    list(pool.map({call}, {people}))"],
            "tasks": [f"for future in [{call}(to) for to in {people}]:", f"    {self._result('future')}"],
            "subgraphs": [f"for to in {people}:", f'    {self._invoke(f"{call}_graph")}({{"to": to}})'],
            "Send": [f'{self._await}{call}(state["to"])'],
        }[loop.runner]

    def _trip_lines(self, trip: Trip) -> list[str]:
        self._write_function(f"visit_{trip.name.lower()}(trip)", trips.body(trip, self._program.is_async))
        name = 'state["to"]' if trip.branches else f'"{trip.name}"'
        return [f"{self._await}visit_{trip.name.lower()}({name})"]

    def _write_part(self, name: str, part: Part) -> str:
        """Write a part, and return the name of the function or subgraph that runs it."""
        steps = []
        for number, step in enumerate(part.steps, 1):
            others = {"question": ['interrupt("Go on?")'], "hiccup": [f'service.hiccup("{name}, step {number}")']}
            write = self._trip_lines if isinstance(step, Trip) else self._loop_lines
            steps.append(others[step] if isinstance(step, str) else write(step))
        lines, ending = [line for step in steps for line in step], f'return {{"visited": ["{name}"]}}'
        if part.place == "node":
            self._write_function(f"{name}(state)", [*lines, ending])
        elif part.place == "task":
            self._write_function(f"{name}_task()", [*lines, ending], f"@task({', '.join(_retry(part))})")
            self._write_function(f"{name}(state)", [f"return {self._result(f'{name}_task()')}"])
        else:
            # One kind of subgraph has all the steps in one node, and the other has a node for each.
            bodies = [lines] if part.place == "subgraph" else steps
            nodes = [f"{name}_{number}" for number in range(1, len(bodies) + 1)]
            for node, body in zip(nodes, bodies, strict=True):
                self._write_function(f"{node}(state)", [*body, ending])
            self._write_subgraph(f"{name}_graph", "State", nodes)
            if part.place == "subgraph" and self._program.layout != "entrypoint":
                return f"{name}_graph"
            self._write_function(f"{name}(state)", [f"return {self._invoke(f'{name}_graph')}(state)"])
        return name

    def _write_entrypoint(self, parts: dict[str, Part]) -> None:
        calls = [f"{self._await}{self._write_part(name, part)}(state)" for name, part in parts.items()]
        retry = _retry(*(part for part in parts.values() if part.place != "task"))
        self._write_function("graph(state)", calls, f"@entrypoint({', '.join(retry)})")

    def _write_graph(self, parts: dict[str, Part]) -> None:
        lines, previous = ["builder = StateGraph(State)"], "START"
        for name, part in parts.items():
            arguments = [f'"{name}"', self._write_part(name, part), *(_retry(part) if part.place != "task" else [])]
            lines.append(f"builder.add_node({', '.join(arguments)})")
            last = f'"{name}"'
            if items := _sent_to(part.steps[0]):
                sends = f'[Send("{name}", {{"to": to}}) for to in {items}]'
                last = f'"after_{name}"'  # Edges from the branches themselves would be followed once for each.
                lines.append(f"builder.add_node({last}, lambda state: None)")
                self._write_function(f"fan_out_{name}(state)", [f"return {sends} or {last}"])
                lines.append(f"builder.add_conditional_edges({previous}, fan_out_{name})")
                lines.append(f'builder.add_edge("{name}", {last})')
            else:
                lines.append(f'builder.add_edge({previous}, "{name}")')
            if self._program.layout == "chain":
                previous = last
        self._blocks.append("\n".join([*lines, "graph = builder.compile()"]))
