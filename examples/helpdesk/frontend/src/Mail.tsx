import { type Schemas, api, data } from "./api";
import { Form } from "./Form";

type Reply = Schemas["Reply"];

export function Mail({ reply }: { reply: Reply }) {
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

export function Review({ reply, edit }: { reply: Reply; edit: () => void }) {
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

export function Settle({ reply }: { reply: Reply }) {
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
        <div className="row">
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

/** What came of the last mail that staff approved. Why it was not sent is in the note above it. */
export function Outcome({ reply }: { reply: Reply }) {
  if (reply.status === "sent") return <p className="card good">The mail was sent to {reply.to}.</p>;
  return reply.status === "failed" && <p className="card bad">The mail to {reply.to} was not sent.</p>;
}
