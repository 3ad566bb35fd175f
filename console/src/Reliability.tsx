import type { Schemas } from "@counterfoil/client";
import { Link } from "wouter";
import { useFilters, useTitle, withQuery } from "./address";
import { useRead } from "./session";
import { Facts, Table } from "./ui/parts";
import { Empty, Loaded } from "./ui/states";
import { Exact } from "./ui/text";

const percent = (share: number) => `${(100 * share).toFixed(1)}%`;

const Rate = ({ of }: { of: Schemas["Rate"] | null }) =>
  of ? (
    <>
      <strong>{percent(of.value)}</strong>{" "}
      <span className="quiet">
        {percent(of.low)} to {percent(of.high)}, of {of.of.toLocaleString()}
      </span>
    </>
  ) : (
    "—"
  );

export function Reliability() {
  useTitle("Reliability");
  const [filters, change] = useFilters();
  const graphs = useRead(["graphs"], (api) => api.GET("/v1/graphs"));
  return (
    <div className="stack">
      <header className="heading">
        <h1>Reliability</h1>
        <select aria-label="Graph" value={filters.graph} onChange={(it) => change({ graph: it.target.value })}>
          {graphs.data?.map(({ name }) => (
            <option key={name}>{name}</option>
          ))}
        </select>
      </header>
      <Loaded query={graphs}>{([first]) => <Figures graph={filters.graph ?? first.name} />}</Loaded>
    </div>
  );
}

function Figures({ graph }: { graph: string }) {
  const query = useRead(["reliability", graph], (api) => api.GET("/v1/reliability", { params: { query: { graph } } }));
  return (
    <Loaded query={query}>
      {({ observed, predicted, gates }) =>
        !observed ? (
          <Empty title="No run of this graph has succeeded or failed yet" />
        ) : (
          <>
            <section className="card" aria-label="Success">
              <Facts
                of={{
                  "Of its latest runs, these succeeded": <Rate of={observed} />,
                  "What went wrong": observed.value < 1 && (
                    <Link to={withQuery("/runs", { graph, status: "failed" })}>Its failed runs</Link>
                  ),
                  "Its gates predict": predicted !== null && <strong>{percent(predicted)}</strong>,
                  "Improving this would help most": gates[0]?.gain > 0 && <Exact>{gates[0].contract}</Exact>,
                }}
              />
            </section>
            {gates.length ? (
              <Table
                rows={gates.map((it) => ({ ...it, id: it.contract }))}
                columns={{
                  Gate: (it) => <Exact>{it.contract}</Exact>,
                  "First pass": (it) => <Rate of={it.first_pass} />,
                  Repaired: (it) => <Rate of={it.repair} />,
                  "To gain": (it) => `${(100 * it.gain).toFixed(1)} points`,
                }}
              />
            ) : (
              <Empty title="These runs met no gate">Put a contract on a step, and its pass rates appear here.</Empty>
            )}
            <p className="quiet">
              Intervals are for 95%. The prediction assumes that gates fail independently, and that nothing else does.
              How many errors a gate misses needs known answers, so it comes only from <code>counterfoil eval</code>.
            </p>
          </>
        )
      }
    </Loaded>
  );
}
