import { Refused, type Schemas } from "@counterfoil/client";
import { useInfiniteQuery } from "@tanstack/react-query";
import { useRef } from "react";
import { useTitle } from "../address";
import { EffectCard } from "../cards/EffectCard";
import { WholeId } from "../runs/WholeId";
import { useSession } from "../session";
import { Empty } from "../ui/states";
import { Entries, EntryPage, through, type Entry } from "./Entries";
import { BADGES, type Badge } from "./badges";
import { Export } from "./Export";
import { Finder, useFinding } from "./Finder";

const CONTRADICTED: Badge = { tone: "warn", badge: "Contradicted" };
const STATUSES = Object.fromEntries(Object.entries(BADGES).map(([status, it]) => [status, it.badge]));

function whose(scope: Schemas["Ledger"]["scope"], me: Schemas["Me"]) {
  if (scope === "tenant") return "Every payment, mail or other action, from everyone's conversations.";
  const ofRole = "those that needed approval from your role";
  if (scope === "roles") return `Of all actions, you see only ${ofRole}.`;
  return `You see the actions of your own conversations${me.roles?.length ? `, and ${ofRole}` : ""}. Others are hidden.`;
}

function entryOf(it: Schemas["Effect"], isContradicted: boolean): Entry {
  const { tone, badge } = isContradicted ? CONTRADICTED : BADGES[it.status];
  const via = new Map(Object.entries(it.approved_via));
  const approvers = it.approved_by.map((person) => through(person, via.get(person))).join(" and ");
  const approved = `Approved ${it.status === "proposed" ? "so far " : ""}by ${approvers}`;
  const why = ["failed", "abandoned"].includes(it.status) && it.error?.message;
  return {
    name: it.name,
    summary: it.summary,
    arguments: it.arguments,
    badge: <span className={`status ${tone}`}>{badge}</span>,
    people: [approvers && approved + (it.asked ? ", with changed values." : "."), why].filter(Boolean).join(" "),
    at: it.created_at,
  };
}

export function Ledger() {
  useTitle("Ledger");
  const { api, me } = useSession();
  const { query, period, isBackwards, isFiltered } = useFinding<Schemas["EffectStatus"]>(STATUSES);
  const ledger = useInfiniteQuery({
    queryKey: ["ledger", query],
    queryFn: ({ pageParam: cursor }) =>
      api.data(api.GET("/v1/effects", { params: { query: { ...query, limit: 50, cursor } } })),
    initialPageParam: undefined as string | undefined,
    getNextPageParam: (page) => page.next ?? undefined,
    refetchInterval: 10_000,
    enabled: !isBackwards,
  });
  // It stays while another search loads, so that the page does not jump under the field.
  const scope = useRef<Schemas["Ledger"]["scope"]>(undefined);
  scope.current = ledger.data?.pages[0].scope ?? scope.current;
  const contradicted = new Set(ledger.data?.pages.flatMap((page) => page.contradicted));
  const isBarred = ledger.error instanceof Refused && ledger.error.status === 403;
  const none = scope.current === "tenant" ? "No actions yet" : "No actions that you may see";
  return (
    <div className="stack">
      <header className="heading">
        <div>
          <h1>Ledger</h1>
          {scope.current && !isBarred && <p className="quiet">{whose(scope.current, me)}</p>}
        </div>
        {scope.current === "tenant" && !isBackwards && <Export period={period} />}
      </header>
      {!isBarred && <Finder hint="Order, amount, action or approver" statuses={STATUSES} />}
      {isBarred ? (
        <Empty title="You may not see the ledger">An operator or an auditor can look something up for you.</Empty>
      ) : (
        !isBackwards && (
          <Entries
            of={{ ...ledger, data: ledger.data?.pages.flatMap((page) => page.items) }}
            entryOf={(it) => entryOf(it, contradicted.has(it.id))}
            otherwise={<Empty title={isFiltered ? "Nothing that you may see fits" : none} />}
          />
        )
      )}
    </div>
  );
}

export function EffectPage({ id }: { id: string }) {
  useTitle("Action");
  return (
    <EntryPage list="Ledger" id={id}>
      <WholeId of={id}>
        <EffectCard key={id} id={id} />
      </WholeId>
    </EntryPage>
  );
}
