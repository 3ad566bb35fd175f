import type { Schemas } from "@counterfoil/client";
import { Fragment } from "react";
import { Link } from "wouter";
import { useTitle, withQuery } from "../address";
import { byId, useRead, useRefresh, useThread } from "../session";
import { EffectLink, Facts, Status, When } from "../ui/parts";
import { Loaded, More } from "../ui/states";
import { Exact, Text } from "../ui/text";
import { CancelRun, RetryRun, isLive } from "./actions";
import { Budget } from "./Budget";
import { Drawing } from "./Drawing";
import { Effects } from "./Effects";
import { Steps } from "./Steps";
import { Events, useEvents } from "./Timeline";
import { Undo, stands } from "./Undo";
import { Waits } from "./Waits";
import { Waterfall } from "./Waterfall";

const TABS = ["Timeline", "Graph", "State", "Trace"];
const OF_GRAPHS = ["Graph", "State"];

export function RunPage({ id, tab = "timeline" }: { id: string; tab?: string }) {
  useTitle(`Run ${id.slice(0, 8)}`);
  const query = useRead(["run", id], (api) => api.GET("/v1/runs/{id}", byId(id)));
  return (
    <div className="stack">
      <header className="heading">
        <h1>
          <Link to="/runs">Runs</Link> / <span className="id">{id.slice(0, 8)}</span>{" "}
          <span role="status">{query.data && <Status of={query.data.status} />}</span>
        </h1>
        <div className="buttons">
          <Undo kind="runs" id={id} isOffered={!!query.data?.effects.some(stands)} />
          {query.data && isLive(query.data) && <CancelRun id={id} />}
          {query.data?.status === "failed" && <RetryRun id={id} />}
        </div>
      </header>
      <Loaded query={query}>{(run) => <Details run={run} tab={tab} />}</Loaded>
    </div>
  );
}

function Details({ run, tab }: { run: Schemas["Run"]; tab: string }) {
  const refresh = useRefresh();
  const events = useEvents(run.thread, run.id);
  useThread(events.data && run.thread, events.data?.at(-1)?.seq ?? 0, ({ action }) => action === "token" || refresh());
  return (
    <>
      {run.undoes.length > 0 && (
        <p className="notice">
          This run was begun to undo
          {run.undoes.map((it) => (
            <Fragment key={it}>
              {" "}
              <EffectLink id={it} />
            </Fragment>
          ))}
          .
        </p>
      )}
      <Waits of={run.waits} />
      {run.error && (
        <div className="notice bad stack">
          <Text>{run.error.message}</Text>
          {run.error.traceback && (
            <details>
              <summary>Traceback</summary>
              <Exact>{run.error.traceback}</Exact>
            </details>
          )}
        </div>
      )}
      <div className="run">
        <section className="card stack">
          <nav className="tabs" aria-label="Views of the run">
            {TABS.filter((name) => !(run.undoes.length && OF_GRAPHS.includes(name))).map((name) => (
              <Link key={name} to={`/runs/${run.id}/${name.toLowerCase()}`} aria-current={tab === name.toLowerCase()}>
                {name}
              </Link>
            ))}
          </nav>
          {tab === "timeline" && <Loaded query={events}>{(found) => <Events of={found} />}</Loaded>}
          {tab === "graph" && <Loaded query={events}>{(found) => <Drawing run={run} events={found} />}</Loaded>}
          {["timeline", "graph"].includes(tab) && <More of={events} label="Later events" />}
          {tab === "state" && <Steps run={run} />}
          {tab === "trace" && <Waterfall run={run} />}
        </section>
        <div className="stack">
          <section className="card" aria-label="About the run">
            <Facts
              of={{
                Graph: <Text>{run.graph}</Text>,
                Thread: (
                  <Link to={withQuery("/playground", { graph: run.graph, thread: run.thread })}>
                    <Text>{run.thread}</Text>
                  </Link>
                ),
                "Asked by": <Text>{run.requester}</Text>,
                Began: <When at={run.created_at} />,
                "Request id": run.request_id && <Exact>{run.request_id}</Exact>,
                Policy: <span className="id">{run.policy_hash.slice(0, 12)}</span>,
              }}
            />
          </section>
          <Effects of={run.effects} />
          <Budget id={run.id} isRunning={run.status === "running"} />
        </div>
      </div>
    </>
  );
}
