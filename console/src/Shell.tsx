import { useEffect, useRef } from "react";
import { Link, Redirect, Route, Switch, useLocation } from "wouter";
import { Decided } from "./inbox/Decided";
import { Inbox } from "./inbox/Inbox";
import { InboxCount, QueueProvider } from "./inbox/queue";
import { ApprovalPage } from "./ledger/Approvals";
import { AUDITOR_PAGES, AuditorPages } from "./ledger/AuditorPages";
import { EffectPage, Ledger } from "./ledger/Ledger";
import { Playground } from "./playground/Playground";
import { Reliability } from "./Reliability";
import { RunPage } from "./runs/RunPage";
import { Runs } from "./runs/Runs";
import { hasRole, useSession } from "./session";
import { Boundary, Empty } from "./ui/states";
import { Text } from "./ui/text";

const PAGES = ["Inbox", "Decided", "Runs", "Ledger", "Playground", "Reliability"];
const CONNECTION = { open: "Live", connecting: "Reconnecting…", unauthenticated: "Not live", closed: "Not live" };

export function Shell() {
  const { me, state, signOut } = useSession();
  const section = useLocation()[0].split("/")[1];
  const pages = me.read_only ? AUDITOR_PAGES : PAGES.filter((it) => it !== "Reliability" || hasRole(me, "operator"));
  const main = useRef<HTMLElement>(null);
  useEffect(() => void scrollTo(0, 0), [section]);
  return (
    <QueueProvider>
      <button className="skip" onClick={() => main.current?.focus()}>
        Skip to the content
      </button>
      <header className="top">
        <span className="brand">
          <img src="icon.svg" alt="" /> <span>Counterfoil</span>
        </span>
        <nav aria-label="Pages">
          {pages.map((name) => (
            <Link key={name} to={`/${name.toLowerCase()}`} aria-current={section === name.toLowerCase() && "page"}>
              {name}
              {name === "Inbox" && <InboxCount />}
            </Link>
          ))}
        </nav>
        <div className="who">
          <span role="status" className={`connection ${state}`}>
            {CONNECTION[state]}
          </span>
          <span className="name" title={me.roles?.join(", ") ?? "Every role"}>
            <Text>{me.tenant === "default" ? me.id : `${me.id} (${me.tenant})`}</Text>
          </span>
          {signOut && <button onClick={signOut}>Sign out</button>}
        </div>
      </header>
      <main ref={main} tabIndex={-1}>
        <Boundary key={section}>
          <Switch>
            {me.read_only && <AuditorPages />}
            <Route path="/inbox/:kind?/:id?">{({ kind, id }) => <Inbox kind={kind} id={id} />}</Route>
            <Route path="/decided" component={Decided} />
            <Route path="/decided/:id">{({ id }) => <ApprovalPage list="Decided" id={id} />}</Route>
            <Route path="/approvals/:id">{({ id }) => <Redirect to={`/inbox/approval/${id}`} replace />}</Route>
            <Route path="/runs" component={Runs} />
            <Route path="/runs/:id/:tab?">{({ id, tab }) => <RunPage key={id} id={id} tab={tab} />}</Route>
            <Route path="/ledger" component={Ledger} />
            <Route path="/ledger/:id">{({ id }) => <EffectPage id={id} />}</Route>
            <Route path="/playground" component={Playground} />
            <Route path="/reliability" component={Reliability} />
            <Route path="/">
              <Redirect to="/inbox" replace />
            </Route>
            <Empty title="There is no such page">Check the link, or choose a page above.</Empty>
          </Switch>
        </Boundary>
      </main>
    </QueueProvider>
  );
}
