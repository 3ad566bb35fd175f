import { type Schemas, api, data } from "./api";
import { Form, TextBox } from "./Form";
import { useKept } from "./kept";
import { Mail, Outcome, Review, Settle } from "./Mail";

type Ticket = Schemas["Ticket"];
/** What is being typed, and the revision of the ticket that its writer has read. */
type Writing = Schemas["NewText"];

/** What a ticket needs from staff. No button here changes what is shown of it: Django's announcements do. */
export function StaffWork({ ticket }: { ticket: Ticket }) {
  const [writing, setWriting] = useKept<Writing>(`draft-${ticket.id}`);
  const write = (text: string) => setWriting({ text, seen: ticket.revision });
  const unknown = ticket.replies.find((it) => it.status === "unknown");
  const last = ticket.replies.at(-1);
  const draft = ticket.state === "review" ? last : undefined;
  const canWrite = !writing && (ticket.can_draft || !!draft);
  return (
    <>
      <div aria-live="polite">{last?.is_for_last_message && <Outcome reply={last} />}</div>
      {unknown && <Settle key={`${unknown.id}/${unknown.attempt}`} reply={unknown} />}
      {writing && <Write ticket={ticket} draft={draft} writing={writing} setWriting={setWriting} />}
      {!writing && draft && <Review key={draft.id} reply={draft} edit={() => write(draft.body)} />}
      {!writing && !draft && (
        <div className="row">
          {ticket.can_draft && <button onClick={() => write("")}>Write a mail</button>}
          {ticket.state === "with_staff" && <Close key={ticket.revision} ticket={ticket} />}
        </div>
      )}
      {ticket.unsent.length > 0 && (
        <details open={ticket.state !== "answered" && ticket.state !== "closed"}>
          <summary>Unsent drafts</summary>
          {ticket.unsent.map((text) => (
            <div key={text} className="card">
              <p className="text">{text}</p>
              {canWrite && <button onClick={() => write(text)}>Use this text</button>}
            </div>
          ))}
        </details>
      )}
    </>
  );
}

function Close({ ticket }: { ticket: Ticket }) {
  const request = { params: { path: { id: ticket.id } }, body: { seen: ticket.revision } };
  return (
    <Form send={() => data(api.POST("/api/tickets/{id}/close", request))}>
      <button>Close without a mail</button>
    </Form>
  );
}

type WriteProps = {
  ticket: Ticket;
  draft?: Schemas["Reply"];
  writing: Writing;
  setWriting: (to: Writing | null) => void;
};

function Write({ ticket, draft, writing, setWriting }: WriteProps) {
  async function save() {
    await data(api.POST("/api/tickets/{id}/drafts", { params: { path: { id: ticket.id } }, body: writing }));
    setWriting(null);
  }
  return (
    <section className="card review" aria-label="Write a mail">
      {writing.seen < ticket.revision && (
        <div className="card doubt" role="note">
          <p>The customer or a colleague has written since you began.{draft && " Yours would replace this draft:"}</p>
          {draft && <Mail reply={draft} />}
          <button onClick={() => setWriting({ ...writing, seen: ticket.revision })}>I have read it</button>
        </div>
      )}
      <Form key={writing.seen} send={save}>
        <TextBox label="Your draft" isMain text={writing.text} onChange={(text) => setWriting({ ...writing, text })} />
        <div className="row">
          <button className="primary">Ask for approval</button>
          <button type="button" onClick={() => setWriting(null)}>
            Discard
          </button>
        </div>
      </Form>
    </section>
  );
}
