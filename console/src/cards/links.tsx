import type { ReactNode } from "react";
import { Link } from "wouter";
import { byId, useRead } from "../session";

const PAGES = { effects: "/ledger", runs: "/runs" };

/** A link to what may be another user's. It is only text unless the server lets this person open it. */
export function LinkIfOpen({ kind, id, children }: { kind: keyof typeof PAGES; id: string; children: ReactNode }) {
  const found = useRead<unknown>(["may open", id], (api) => api.GET(`/v1/${kind}/{id}`, byId(id)));
  return found.isSuccess ? <Link to={`${PAGES[kind]}/${id}`}>{children}</Link> : children;
}

/** Whoever may read an approval or an effect may open its run and its ledger entry. */
export const Records = ({ run, effect }: { run: string; effect?: string | null }) => (
  <span className="records">
    <Link to={`/runs/${run}`}>Its run</Link>
    {effect && <Link to={`/ledger/${effect}`}>Its ledger entry</Link>}
  </span>
);
