// An auditor's pages. A link to any other leads to the nearest thing that she may read, never to a refusal.
import { Redirect, Route, Switch } from "wouter";
import { RunPage } from "../runs/RunPage";
import { ApprovalPage, Approvals } from "./Approvals";
import { EffectPage, Ledger } from "./Ledger";

export const AUDITOR_PAGES = ["Ledger", "Approvals"];

export const AuditorPages = () => (
  <Switch>
    <Route path="/ledger" component={Ledger} />
    <Route path="/ledger/:id">{({ id }) => <EffectPage id={id} />}</Route>
    <Route path="/approvals" component={Approvals} />
    <Route path="/approvals/:id">{({ id }) => <ApprovalPage list="Approvals" id={id} />}</Route>
    <Route path="/runs/:id/:tab?">{({ id }) => <RunPage key={id} id={id} />}</Route>
    {["/inbox/approval/:id", "/decided/:id"].map((path) => (
      <Route<{ id: string }> key={path} path={path}>
        {({ id }) => <Redirect to={`/approvals/${id}`} replace />}
      </Route>
    ))}
    {["/inbox/effect/:id", "/inbox/stuck/:id"].map((path) => (
      <Route<{ id: string }> key={path} path={path}>
        {({ id }) => <Redirect to={`/ledger/${id}`} replace />}
      </Route>
    ))}
    <Redirect to="/ledger" replace />
  </Switch>
);
