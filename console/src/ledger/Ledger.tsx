import type { Schemas } from "@counterfoil/client";
import { Link } from "wouter";
import { useFilters, useTitle } from "../address";
import { EffectCard } from "../cards/EffectCard";
import { usePages } from "../session";
import { Filters, RunLink, Status, Table, When } from "../ui/parts";
import { Empty, Loaded, More } from "../ui/states";
import { Brief, Exact, Text } from "../ui/text";

const STATUSES: Schemas["EffectStatus"][] = [
  "committed",
  "accepted",
  "unknown",
  "undone",
  "failed",
  "abandoned",
  "proposed",
  "started",
];

export function Ledger() {
  useTitle("Ledger");
  const [{ search, status }] = useFilters();
  const query = { search: search?.trim() || undefined, status: STATUSES.find((it) => it === status), limit: 50 };
  const effects = usePages(
    ["effects", query],
    (api, cursor) => api.GET("/v1/effects", { params: { query: { ...query, cursor } } }),
    { refetchInterval: 10_000 },
  );
  return (
    <div className="stack">
      <header className="heading">
        <h1>Ledger</h1>
        <Filters hint="Argument, key, name or approver" choices={{ status: STATUSES }} />
      </header>
      <Loaded query={effects}>
        {(rows) =>
          rows.length ? (
            <Table
              rows={rows}
              columns={{
                Effect: (it) => (
                  <Link to={`/ledger/${it.id}`}>
                    <Exact>{it.name}</Exact>
                  </Link>
                ),
                Status: (it) => <Status of={it.status} />,
                Arguments: (it) => <Brief of={it.arguments} />,
                "Approved by": (it) => <Text>{it.approved_by.join(", ") || "—"}</Text>,
                Policy: (it) => <span className="id">{it.policy_hash.slice(0, 12)}</span>,
                Run: (it) => <RunLink id={it.run_id} />,
                Proposed: (it) => <When at={it.created_at} />,
              }}
            />
          ) : (
            <Empty title={search || status ? "No effect fits" : "No effects yet"}>
              Every payment, mail or other effect that an agent proposes is recorded here.
            </Empty>
          )
        }
      </Loaded>
      <More of={effects} />
    </div>
  );
}

export function EffectPage({ id }: { id: string }) {
  useTitle("Effect");
  return (
    <div className="stack narrow">
      <h1>
        <Link to="/ledger">Ledger</Link> / <span className="id">{id.slice(0, 8)}</span>
      </h1>
      <EffectCard key={id} id={id} />
    </div>
  );
}
