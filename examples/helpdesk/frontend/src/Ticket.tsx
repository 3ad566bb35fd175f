import { useQuery } from "@tanstack/react-query";
import { useEffect } from "react";
import { Link } from "wouter";
import { type Schemas, api, data } from "./api";
import { Badge } from "./Badge";
import { Form, TextBox, Trouble } from "./Form";
import { useKept } from "./kept";
import { StaffWork } from "./StaffWork";

export function Ticket({ id, isStaff }: { id: number; isStaff: boolean }) {
  const params = { path: { id } };
  const query = useQuery({ queryKey: ["ticket", id], queryFn: () => data(api.GET("/api/tickets/{id}", { params })) });
  const ticket = query.data;
  useEffect(() => void scrollTo(0, 0), []);
  const back = (
    <Link href="/" className="back">
      ← All tickets
    </Link>
  );
  if (!ticket) {
    return (
      <>
        {back}
        <Trouble error={query.error} />
      </>
    );
  }
  return (
    <>
      {back}
      <header className="heading">
        <h1 tabIndex={-1} ref={focus}>
          {ticket.subject}
        </h1>
        <span role="status">
          <Badge state={ticket.state} isStaff={isStaff} />
        </span>
      </header>
      <Trouble error={query.error} />
      <div role="log" aria-label="Conversation" className="thread">
        {ticket.entries.map((entry) => (
          <Entry key={entry.id} entry={entry} customer={ticket.customer} />
        ))}
      </div>
      {isStaff ? <StaffWork ticket={ticket} /> : <AddMessage ticket={ticket} />}
    </>
  );
}

/** The next Tab then goes to the ticket's buttons, and not through the rest of the list. */
function focus(heading: HTMLElement | null) {
  heading?.focus({ preventScroll: true });
}

function AddMessage({ ticket }: { ticket: Schemas["Ticket"] }) {
  const [text, setText] = useKept<string>(`message-${ticket.id}`);
  async function send({ text }: Record<string, string>, seen: number) {
    await data(api.POST("/api/tickets/{id}/messages", { params: { path: { id: ticket.id } }, body: { text, seen } }));
    setText(null);
  }
  return (
    <>
      {ticket.state === "unknown" && (
        <p className="card doubt">
          We tried to mail you a reply, and cannot tell if it went. Our staff will check, and then read anything you
          add.
        </p>
      )}
      <Form send={send} seen={ticket.revision}>
        <TextBox label="Add a message" text={text} onChange={setText} />
        <button className="primary">Send</button>
      </Form>
    </>
  );
}

function Entry({ entry, customer }: { entry: Schemas["Entry"]; customer: string }) {
  const authors: Partial<Record<typeof entry.kind, string>> = {
    customer,
    answer: "Assistant",
    question: "Assistant",
    mail: "Sent by mail",
  };
  if (entry.kind === "note") return <p className="step note">Staff only · {entry.text}</p>;
  if (!authors[entry.kind]) return <p className="step">{entry.text}</p>;
  return (
    <article className={`card ${entry.kind}`}>
      <header>
        <strong>{authors[entry.kind]}</strong>
        <time className="quiet" dateTime={entry.at}>
          {new Date(entry.at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}
        </time>
      </header>
      <p className="text">{entry.text}</p>
      {entry.quotes.map((quote, at) => (
        <blockquote key={at}>
          {quote.text} <cite>{quote.article}</cite>
        </blockquote>
      ))}
    </article>
  );
}
