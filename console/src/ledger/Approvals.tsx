// Approvals with how each ended: all of them for an auditor, and for anyone else those that they decided.
import type { Schemas } from "@counterfoil/client";
import type { ReactNode } from "react";
import { useTitle } from "../address";
import { ApprovalCard } from "../cards/ApprovalCard";
import { OutcomeBadge } from "../cards/Outcome";
import { usePages } from "../session";
import { Empty } from "../ui/states";
import { Entries, EntryPage, through, type Entry } from "./Entries";
import { Finder, useFinding } from "./Finder";

type Approval = Schemas["Approval"];

const STATUSES: Record<Schemas["ApprovalStatus"], string> = {
  pending: "Waiting",
  approved: "Approved, not sent yet",
  used: "Approved and sent",
  rejected: "Rejected",
  same: "A repeat",
  expired: "Expired",
  void: "Replaced or withdrawn",
};

export const DID: Record<Schemas["DecisionKind"], string> = {
  approved: "approved it",
  rejected: "rejected it",
  same: "said it was a repeat",
  edited: "changed it",
};

type Props = {
  title: string;
  about: string;
  decidedBy?: "me";
  tell: (of: Approval) => Pick<Entry, "people" | "at">;
  otherwise: ReactNode;
};

export function ApprovalList({ title, about, decidedBy, tell, otherwise }: Props) {
  useTitle(title);
  const { query, isBackwards, isFiltered } = useFinding(STATUSES);
  const approvals = usePages(
    ["approvals", decidedBy, query],
    (api, cursor) =>
      api.GET("/v1/approvals", { params: { query: { ...query, decided_by: decidedBy, limit: 50, cursor } } }),
    { refetchInterval: 5000, enabled: !isBackwards },
  );
  const entryOf = (it: Approval): Entry => ({
    ...tell(it),
    name: it.effect,
    summary: it.effect_id ? it.summary : "Raise a spending limit",
    arguments: it.arguments,
    badge: <OutcomeBadge of={it} />,
  });
  return (
    <div className="stack">
      <header>
        <h1>{title}</h1>
        <p className="quiet">{about}</p>
      </header>
      <Finder hint="Order, amount or person" statuses={STATUSES} />
      {!isBackwards && (
        <Entries of={approvals} entryOf={entryOf} otherwise={isFiltered ? <Empty title="Nothing fits" /> : otherwise} />
      )}
    </div>
  );
}

function everyone({ requester, decisions, created_at }: Approval) {
  const decided = decisions.map((it) => `${through(it.by, it.via)} ${DID[it.kind]}`);
  return { people: [`${requester} asked`, ...decided].join(", "), at: created_at };
}

export const Approvals = () => (
  <ApprovalList
    title="Approvals"
    about="Everything that a person was asked to approve, newest first."
    tell={everyone}
    otherwise={<Empty title="Nobody has been asked to approve anything yet" />}
  />
);

export function ApprovalPage({ list, id }: { list: string; id: string }) {
  useTitle("Approval");
  return (
    <EntryPage list={list} id={id}>
      <ApprovalCard key={id} id={id} />
    </EntryPage>
  );
}
