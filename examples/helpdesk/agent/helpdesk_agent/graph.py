"""The flow. Models fill in typed results, and the code here decides what follows from each."""

from typing import Annotated, Any, Literal

from langgraph.graph import START, StateGraph
from pydantic import BaseModel
from pydantic_ai import UnexpectedModelBehavior

from counterfoil import ContractError, Declined, Forbidden, current, progress
from helpdesk_agent.conversation import Request, Turn, add_turns, has_just_asked, history
from helpdesk_agent.knowledge import Article
from helpdesk_agent.mail import send_reply
from helpdesk_agent.models import model_for
from helpdesk_agent.news import HandedOver, Said, Triaged
from helpdesk_agent.preferences import recall, remember
from helpdesk_agent.search import SearchState, searcher
from helpdesk_agent.triage import Answer, Customer, Draft, Handoff, Search, Triage, triager
from helpdesk_agent.writer import Brief, Reply, reply, writer

Update = dict[str, Any]

# For staff, in place of Counterfoil's own messages, which are written for a model.
NOT_SENT = {
    "rejected": "The draft was rejected, so the customer has had no reply.",
    "approval_expired": "The draft is too old to send. Write it again.",
    "invalid_arguments": "The customer's address cannot be mailed.",
}


class Input(BaseModel):
    request: Request


class State(Input):
    turns: Annotated[list[Turn], add_turns] = []
    owes_mail: bool = False
    """A draft was called for, and has been neither sent nor handed to a person."""
    # The rest is about the present request alone.
    triage: Triage | None = None
    articles: list[Article] = []
    reply: Reply | None = None
    trouble: str | None = None
    """Why a person has to take over."""


def receive(state: State) -> Update:
    request = state.request
    fresh: Update = {"triage": None, "articles": [], "reply": None, "trouble": None}
    if request.kind == "message":
        return fresh | {"turns": [Turn(message=request.message, kind="customer", text=request.text)]}
    if "staff" not in current().principal.roles:
        raise Forbidden("Only staff can edit a reply.")
    return fresh | {"reply": Reply(kind="answer", text=request.text), "owes_mail": True}


def after_receive(state: State) -> Literal["triage", "send"]:
    return "triage" if state.request.kind == "message" else "send"


async def triage(state: State) -> Update:
    request = state.request
    try:
        ran = await triager.run(
            request.prompt(),
            model=model_for("triage"),
            deps=Customer(company=current().principal.tenant, preferences=await recall()),
            message_history=history(state.turns, request),
        )
    except UnexpectedModelBehavior:
        return {"trouble": "The model could not sort this message."}
    await remember(ran.output.preferences)
    result = ran.output
    # A person wrote or approved that mail, so what follows it is for a person too. They see a draft anyway.
    if isinstance(result, Answer | Search) and any(turn.kind == "mail" for turn in state.turns):
        result = Handoff(reason="The customer has written after our mail.")
    progress(Triaged(message=request.message, route=result.route))
    return {"triage": result, "owes_mail": state.owes_mail or isinstance(result, Draft)}


def after_triage(state: State) -> Literal["say", "search", "hand_over"]:
    match state.triage:
        case Answer():
            return "say"
        case Search() | Draft():
            return "search"
        case _:
            return "hand_over"


async def search(state: State) -> Update:
    assert isinstance(state.triage, Search | Draft)
    found = await searcher.ainvoke(SearchState(message=state.request.message, query=state.triage.query))
    if isinstance(state.triage, Search) and has_just_asked(state.turns) and not found["articles"]:
        return {"trouble": "The knowledge base has nothing on this, even after a question."}
    return {"articles": found["articles"]}


def after_search(state: State) -> Literal["write", "hand_over"]:
    return "hand_over" if state.trouble else "write"


async def write(state: State) -> Update:
    """Apart from `send`, so that the draft is in a checkpoint and does not change while staff read it."""
    brief = Brief(
        company=current().principal.tenant,
        preferences=await recall(),
        channel="mail" if isinstance(state.triage, Draft) else "ticket",
        articles=state.articles,
    )
    try:
        written = await reply.aextract(
            writer,
            state.request.prompt(),
            input=brief,
            model=model_for("writer"),
            deps=brief,
            message_history=history(state.turns, state.request),
        )
    except (ContractError, UnexpectedModelBehavior):
        return {"trouble": "The model wrote no reply that passed the checks."}
    if brief.channel == "ticket" and written.kind == "question" and has_just_asked(state.turns):
        return {"trouble": "No article answers this, even after a question."}
    return {"reply": Reply(**written.model_dump())}  # A checkpoint cannot restore the contract's own class.


def after_write(state: State) -> Literal["say", "send", "hand_over"]:
    if state.trouble:
        return "hand_over"
    return "send" if isinstance(state.triage, Draft) else "say"


def say(state: State) -> Update:
    said = Reply(kind="answer", text=state.triage.text) if isinstance(state.triage, Answer) else state.reply
    assert said is not None
    progress(Said(message=state.request.message, kind=said.kind, text=said.text, quotes=said.quotes))
    return {"turns": [Turn(message=state.request.message, kind=said.kind, text=said.text)]}


def after_say(state: State) -> Literal["hand_over", "__end__"]:
    """A new message voids a draft that was waiting. A mere "thanks" must not make a refund go unanswered."""
    return "hand_over" if state.owes_mail else "__end__"


def send(state: State) -> Update:
    assert state.reply is not None
    request, body = state.request, state.reply.text
    subject = " ".join(f"Re: {request.subject}".split())[:300]
    try:
        send_reply(request.ticket, request.message, request.email, subject, body)
    except Declined as refusal:
        if refusal.code == "key_conflict":  # An edit that came after the mail had gone. The customer has their reply.
            return {"owes_mail": False}
        return {"trouble": NOT_SENT.get(refusal.code, str(refusal))}
    return {"turns": [Turn(message=request.message, kind="mail", text=body)], "owes_mail": False}


def after_send(state: State) -> Literal["hand_over", "__end__"]:
    return "hand_over" if state.trouble else "__end__"


def hand_over(state: State) -> Update:
    reason = state.triage.reason if isinstance(state.triage, Handoff) else state.trouble
    reason = reason or "This message withdrew a draft, so an earlier one has had no reply."
    progress(HandedOver(message=state.request.message, reason=reason))
    return {"owes_mail": False}


builder = StateGraph(State, input_schema=Input)
for node in (receive, triage, search, write, say, send, hand_over):
    builder.add_node(node)
builder.add_edge(START, "receive")
builder.add_conditional_edges("receive", after_receive)
builder.add_conditional_edges("triage", after_triage)
builder.add_conditional_edges("search", after_search)
builder.add_conditional_edges("write", after_write)
builder.add_conditional_edges("say", after_say)
builder.add_conditional_edges("send", after_send)
graph = builder.compile()

# For the eval set, which then pays for no writing, and can give a case earlier `turns`.
triage_alone = StateGraph(State).add_node(triage).add_edge(START, "triage").compile()
