import { useState } from "react";
import { type Schemas, api, data } from "./api";
import { Form, TextBox } from "./Form";

type Ticket = Schemas["Ticket"];
type Reply = Schemas["Reply"];

/** What a ticket needs from staff. Nothing here changes the page: the agent's events do, once it has acted. */
export function StaffWork({ ticket }: { ticket: Ticket }) {
  // What is being typed outlives whatever else happens to the ticket.
  const [writing, setWriting] = useState<{ text?: string }>();
  const unknown = ticket.replies.find((it) => it.status === "unknown");
  const pending = ticket.replies.find((it) => it.status === "pending");
  if (writing) return <Write ticket={ticket} text={writing.text} close={() => setWriting(undefined)} />;
  if (unknown) return <Settle key={unknown.id} reply={unknown} />;
  if (pending && ticket.state === "review") {
    return <Review key={pending.id} reply={pending} edit={() => setWriting({ text: pending.body })} />;
  }
  return ticket.can_draft && <button onClick={() => setWriting({})}>Write a mail</button>;
}

function Mail({ reply }: { reply: Reply }) {
  return (
    <div className="letter">
      <p className="quiet">
        To: {reply.to}
        <br />
        Subject: {reply.subject}
      </p>
      <p className="text">{reply.body}</p>
    </div>
  );
}

function Review({ reply, edit }: { reply: Reply; edit: () => void }) {
  const params = { path: { id: reply.id } };
  const reject = (reason: string | null) => data(api.POST("/api/replies/{id}/reject", { params, body: { reason } }));
  return (
    <section className="card review" aria-labelledby="review">
      <h2 id="review">Draft to approve</h2>
      <Mail reply={reply} />
      <Form send={() => data(api.POST("/api/replies/{id}/approve", { params }))}>
        <div className="row">
          <button className="primary">Approve and send</button>
          <button type="button" onClick={edit}>
            Edit
          </button>
        </div>
      </Form>
      <Form send={({ reason }) => reject(reason.trim() || null)}>
        <div className="row">
          <label>
            Reason to reject (optional)
            <input name="reason" maxLength={150} />
          </label>
          <button>Reject</button>
        </div>
      </Form>
    </section>
  );
}

function Write({ ticket, text, close }: { ticket: Ticket; text?: string; close: () => void }) {
  // If the customer writes meanwhile, Django refuses the draft once, and says why.
  const [message, setMessage] = useState(ticket.last_message);
  async function save({ text }: Record<string, string>) {
    const body = { text, message };
    setMessage(ticket.last_message);
    await data(api.POST("/api/tickets/{id}/drafts", { params: { path: { id: ticket.id } }, body }));
    close();
  }
  return (
    <section className="card review">
      <Form send={save}>
        <TextBox label="Your draft" text={text} />
        <div className="row">
          <button className="primary">Ask for approval</button>
          <button type="button" onClick={close}>
            Cancel
          </button>
        </div>
      </Form>
    </section>
  );
}

function Settle({ reply }: { reply: Reply }) {
  function settle({ outcome }: Record<string, string>) {
    const body = { outcome, attempt: reply.attempt } as Schemas["Settlement"];
    return data(api.POST("/api/replies/{id}/settle", { params: { path: { id: reply.id } }, body }));
  }
  return (
    <section className="card doubt" aria-labelledby="settle">
      <h2 id="settle">Did this mail arrive?</h2>
      <p>The mail server may have taken it, so it is not sent again unless you say so. Look there first.</p>
      {(reply.attempt ?? 1) > 1 && <p>It was sent again, and attempt {reply.attempt} is not confirmed either.</p>}
      <Mail reply={reply} />
      <Form send={settle}>
        {/* By the second press of a double click, this card may be about the next attempt. */}
        <div className="row" onClick={(event) => event.detail > 1 && event.preventDefault()}>
          <button name="outcome" value="arrived">
            It arrived
          </button>
          <button name="outcome" value="send_again">
            It did not: send it again
          </button>
          <button name="outcome" value="give_up">
            It did not: leave it
          </button>
        </div>
      </Form>
    </section>
  );
}
