import { useQuery } from "@tanstack/react-query";
import { Link, Route, Switch, useLocation } from "wouter";
import { type Schemas, api, data, queries } from "./api";
import { Badge, NEEDS_STAFF } from "./Badge";
import { Form, TextBox, Trouble } from "./Form";
import { useKept } from "./kept";
import { useLive } from "./live";
import { Ticket } from "./Ticket";

export function Desk({ me }: { me: Schemas["Me"] }) {
  const isLive = useLive();
  const tickets = useQuery({ queryKey: ["tickets"], queryFn: () => data(api.GET("/api/tickets")) });
  const [here, go] = useLocation();
  async function logOut() {
    await data(api.DELETE("/api/session"));
    sessionStorage.clear();
    go("/");
    await queries.invalidateQueries({ queryKey: ["me"] });
  }
  return (
    <>
      <header className="top">
        <strong>
          <span className="tenant">{me.tenant}</span> <span className="wide">help desk</span>
        </strong>
        <span role="status" className="quiet">
          {isLive ? "Live" : "Connecting…"}
        </span>
        <span className="who">
          {me.name}
          {me.is_staff && ", staff"}
        </span>
        <Form send={logOut}>
          <button>Log out</button>
        </Form>
      </header>
      <div className={`desk ${here === "/" ? "home" : "open"}`}>
        <nav aria-label="Tickets">
          {!me.is_staff && (
            <Link href="/" className="button">
              New ticket
            </Link>
          )}
          <Trouble error={tickets.error} />
          {tickets.data && <Tickets all={tickets.data} isStaff={me.is_staff} />}
        </nav>
        <main>
          <Switch>
            <Route path="/tickets/:id">{({ id }) => <Ticket key={id} id={Number(id)} isStaff={me.is_staff} />}</Route>
            <Route>
              {me.is_staff ? (
                <h1 className="hint">Choose a ticket</h1>
              ) : (
                tickets.data && <NewTicket all={tickets.data} />
              )}
            </Route>
          </Switch>
        </main>
      </div>
    </>
  );
}

type Summaries = Schemas["Summary"][];

function Tickets({ all, isStaff }: { all: Summaries; isStaff: boolean }) {
  if (all.length === 0) return <p className="quiet">No tickets yet.</p>;
  if (!isStaff) return <List tickets={all} isStaff={false} />;
  const waiting = all.filter((it) => NEEDS_STAFF.includes(it.state));
  const others = all.filter((it) => !NEEDS_STAFF.includes(it.state));
  return (
    <>
      <h2>Waiting for staff ({waiting.length})</h2>
      <List tickets={waiting} isStaff />
      {others.length > 0 && <h2>Others</h2>}
      <List tickets={others} isStaff />
    </>
  );
}

function List({ tickets, isStaff }: { tickets: Summaries; isStaff: boolean }) {
  const [here] = useLocation();
  return (
    <ul>
      {tickets.map(({ id, subject, customer, state }) => (
        <li key={id}>
          <Link href={`/tickets/${id}`} aria-current={here === `/tickets/${id}` && "page"}>
            <strong>{subject}</strong>
            <span className="quiet">
              #{id} {isStaff && customer}
            </span>{" "}
            <Badge state={state} isStaff={isStaff} />
          </Link>
        </li>
      ))}
    </ul>
  );
}

function NewTicket({ all }: { all: Summaries }) {
  const [, go] = useLocation();
  const [text, setText] = useKept<string>("new-ticket");
  async function open({ subject, text }: Record<string, string>, seen: number) {
    const ticket = await data(api.POST("/api/tickets", { body: { subject, text, seen } }));
    setText(null);
    go(`/tickets/${ticket.id}`);
  }
  return (
    <div className="card">
      <h1>How can we help?</h1>
      <Form send={open} seen={all[0]?.id}>
        <label>
          Subject
          <input name="subject" required maxLength={150} />
        </label>
        <TextBox label="Message" text={text} onChange={setText} />
        <button className="primary">Open ticket</button>
      </Form>
    </div>
  );
}
