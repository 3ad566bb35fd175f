import type { Schemas } from "@counterfoil/client";
import { useFilters, useTitle } from "../address";
import { usePages, useRead } from "../session";
import { Filters, RunLink, Status, Table, When } from "../ui/parts";
import { Empty, Loaded, More } from "../ui/states";
import { Text } from "../ui/text";
import { wordsFor } from "./Waits";

const STATUSES: Schemas["RunStatus"][] = ["waiting", "running", "queued", "succeeded", "failed", "cancelled"];

function Awaited({ of: [first, ...others] }: { of: Schemas["Wait"][] }) {
  if (!first) return "—";
  return (
    <span className="quiet">
      <Text>{wordsFor(first)}</Text>
      {first.until && (
        <>
          , until <When at={first.until} />
        </>
      )}
      {others.length > 0 && `, and ${others.length} more`}
    </span>
  );
}

export function Runs() {
  useTitle("Runs");
  const [{ search, status, graph }] = useFilters();
  const graphs = useRead(["graphs"], (api) => api.GET("/v1/graphs"));
  const query = { search: search?.trim() || undefined, status: STATUSES.find((it) => it === status), graph, limit: 50 };
  const runs = usePages(
    ["runs", query],
    (api, cursor) => api.GET("/v1/runs", { params: { query: { ...query, cursor } } }),
    { refetchInterval: 5000 },
  );
  return (
    <div className="stack">
      <header className="heading">
        <h1>Runs</h1>
        <Filters
          hint="Thread, person or id"
          choices={{ status: STATUSES, graph: graphs.data?.map((it) => it.name) ?? [] }}
        />
      </header>
      <Loaded query={runs}>
        {(rows) =>
          rows.length ? (
            <Table
              rows={rows}
              columns={{
                Run: (it) => <RunLink id={it.id} />,
                Status: (it) => <Status of={it.status} />,
                "Waits for": ({ waits }) => <Awaited of={waits} />,
                Graph: (it) => <Text>{it.graph}</Text>,
                Thread: (it) => <Text>{it.thread}</Text>,
                "Asked by": (it) => <Text>{it.requester}</Text>,
                Effects: (it) => <Text>{[...new Set(it.effects.map(({ name }) => name))].join(", ") || "—"}</Text>,
                Began: (it) => <When at={it.created_at} />,
              }}
            />
          ) : (
            <Empty title={search || status || graph ? "No run fits" : "No runs yet"}>
              Start one in the playground, from a client, or with <code>counterfoil run</code>.
            </Empty>
          )
        }
      </Loaded>
      <More of={runs} />
    </div>
  );
}
