import type { Schemas } from "@counterfoil/client";
import { useFilters, useTitle } from "../address";
import { hasRole, usePages, useRead, useSession } from "../session";
import { Filters, RunLink, Status, Table, When } from "../ui/parts";
import { Empty, Loaded, More } from "../ui/states";
import { Exact, Text } from "../ui/text";
import { wordsFor } from "./Waits";
import { NamedById } from "./WholeId";

const STATUSES: Schemas["RunStatus"][] = ["waiting", "running", "queued", "succeeded", "failed", "cancelled"];

function Awaited({ of: [first, ...others] }: { of: Schemas["Wait"][] }) {
  if (!first) return;
  return (
    <span className="quiet">
      Waits for <Text>{wordsFor(first)}</Text>
      {first.until && (
        <>
          , until <When at={first.until} />
        </>
      )}
      {others.length > 0 && `, and ${others.length} more`}
    </span>
  );
}

const KINDS = { fork: "Fork", continuation: "Sequel", undo: "Undo" };

const Lineage = ({ of: { parent, attempts } }: { of: Schemas["Run"] }) => (
  <>
    {parent && (
      <span className="quiet">
        {KINDS[parent.kind]} of <RunLink id={parent.run_id} />
      </span>
    )}
    {attempts > 1 && <span className="quiet">Attempt {attempts}</span>}
  </>
);

/** What it was asked, and under that why it has stopped. */
const Story = ({ of: { request, error, waits } }: { of: Schemas["Run"] }) => (
  <>
    <span className="brief request">
      <Text>{request ?? "—"}</Text>
    </span>
    {error && (
      <span className="error">
        {error.node && (
          <>
            <Exact>{error.node}</Exact>:{" "}
          </>
        )}
        <Text>{error.message}</Text>
      </span>
    )}
    <Awaited of={waits} />
  </>
);

const ownEffects = (run: Schemas["Run"]) =>
  new Set(run.effects.filter((it) => it.run_id === run.id).map((it) => it.name));

export function Runs() {
  useTitle("Runs");
  const [{ search, status, graph, thread }, change] = useFilters();
  const seesAll = hasRole(useSession().me, "operator");
  const graphs = useRead(["graphs"], (api) => api.GET("/v1/graphs"));
  const query = {
    search: search?.trim() || undefined,
    status: STATUSES.find((it) => it === status),
    graph,
    thread,
    limit: 50,
  };
  const runs = usePages(
    ["runs", query],
    (api, cursor) => api.GET("/v1/runs", { params: { query: { ...query, cursor } } }),
    { refetchInterval: !query.search && 5000 }, // A search may read every run.
  );
  return (
    <div className="stack runs">
      <header className="heading">
        <h1>Runs</h1>
        <Filters
          hint="Request, error, node or id"
          choices={{ status: STATUSES, graph: graphs.data?.map((it) => it.name) ?? [] }}
        />
      </header>
      {thread && (
        <p className="notice line">
          <Text>{`Only the thread ${thread}`}</Text>
          <button onClick={() => change({ thread: undefined })}>Show every thread</button>
        </p>
      )}
      {runs.data && <NamedById search={query.search} listed={runs.data} />}
      <Loaded query={runs}>
        {(rows) =>
          rows.length ? (
            <Table
              rows={rows}
              columns={{
                Run: (it) => (
                  <>
                    <RunLink id={it.id} />
                    <Lineage of={it} />
                  </>
                ),
                Status: (it) => <Status of={it.status} />,
                Request: (it) => <Story of={it} />,
                Graph: (it) => <Text>{it.graph}</Text>,
                Thread: (it) => <Text>{it.thread}</Text>,
                "Asked by": (it) => <Text>{it.requester}</Text>,
                Effects: (it) => <Text>{[...ownEffects(it)].join(", ") || "—"}</Text>,
                Began: (it) => <When at={it.created_at} />,
              }}
            />
          ) : (
            <Empty title={search || status || graph || thread ? "No run fits" : "No runs yet"}>
              {!seesAll && "Only the runs of conversations that you began are listed. "}
              {search ? (
                "The search looks in requests, errors, graphs, threads, requesters, and the node in which a run failed or waits."
              ) : (
                <>
                  Start one in the playground, from a client, or with <code>counterfoil run</code>.
                </>
              )}
            </Empty>
          )
        }
      </Loaded>
      <More of={runs} />
    </div>
  );
}
