// Follows each approval that was decided in this tab to its end, and tells of one that went wrong after she moved on.
import type { Schemas } from "@counterfoil/client";
import { useQuery } from "@tanstack/react-query";
import { useEffect, useEffectEvent, useState } from "react";
import { Link, useLocation } from "wouter";
import { OutcomeBadge } from "../cards/Outcome";
import { followApproval } from "../cards/useApproval";
import { useSession } from "../session";
import { Brief, Text } from "../ui/text";

type Approval = Schemas["Approval"];

const MOVING = ["approved", "sending"];
const UNSETTLED = [...MOVING, "signed", "accepted", "unknown"];
const SETBACKS = [
  "refused",
  "failed",
  "unknown",
  "blocked",
  "cancelled",
  "run_failed",
  "expired",
  "replaced",
  "withdrawn",
];

const statusOf = (it: Approval | null) => it?.outcome?.status ?? "approved";
export const isSetback = (it?: Approval | null) => !!it && SETBACKS.includes(statusOf(it));
const newsOf = (it: Approval) => `${it.id} ${statusOf(it)}`;

export function useDecisions() {
  // By the id that she decided: how it stands, or the one that took its place. Null until that has been read.
  const [approvals, setApprovals] = useState<Record<string, Approval | null>>({});
  const [told, setTold] = useState<string[]>([]);
  const isNews = (it: Approval) => isSetback(it) && !told.includes(newsOf(it));
  return {
    approvals,
    setbacks: Object.entries(approvals).flatMap(([id, it]) => (it && isNews(it) ? [{ id, it }] : [])),
    follow: (id: string, found: Approval | null = null) => setApprovals((all) => ({ ...all, [id]: found })),
    markTold: (...seen: Approval[]) => setTold((all) => [...all, ...seen.filter(isNews).map(newsOf)]),
  };
}

type Decisions = ReturnType<typeof useDecisions>;

export function Following({ of, addressOf }: { of: Decisions; addressOf: (path: string) => string }) {
  const [address] = useLocation();
  const setbacks = of.setbacks.filter(({ id }) => !address.endsWith(id));
  return (
    <>
      {Object.entries(of.approvals).map(
        ([id, it]) =>
          UNSETTLED.includes(statusOf(it)) && <Follow key={id} id={id} onRead={(found) => of.follow(id, found)} />,
      )}
      {setbacks.length > 0 && (
        <aside className="setbacks card" role="alert">
          <strong>This did not go as you approved it</strong>
          <ul>
            {setbacks.map(({ id, it }) => (
              <li key={id}>
                <Link to={addressOf(`approval/${id}`)}>
                  <Text>{it.summary ?? it.effect}</Text>
                </Link>{" "}
                <OutcomeBadge of={it} />
                {!it.summary && <Brief of={it.arguments} />}
              </li>
            ))}
          </ul>
          <button onClick={() => of.markTold(...setbacks.map(({ it }) => it))}>Got it</button>
        </aside>
      )}
    </>
  );
}

function Follow({ id, onRead }: { id: string; onRead: (found: Approval) => void }) {
  const { api, me } = useSession();
  const { data } = useQuery({
    queryKey: ["decided", id],
    queryFn: async () => (await followApproval(api, me, id)).approval,
    // A day's decisions are not all read again whenever the inbox changes.
    staleTime: "static",
    refetchInterval: ({ state: { data = null, dataUpdateCount, errorUpdateCount } }) =>
      MOVING.includes(statusOf(data)) && dataUpdateCount + errorUpdateCount < 20 ? 1000 : 15_000,
  });
  const report = useEffectEvent(onRead);
  useEffect(() => data && report(data), [data]);
  return null;
}
