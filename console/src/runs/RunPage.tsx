import type { Schemas } from "@counterfoil/client";
import type { ReactNode } from "react";
import { Link } from "wouter";
import { useTitle, withQuery } from "../address";
import { useRefresh, useSession, useThread } from "../session";
import { Facts, Status, When } from "../ui/parts";
import { Failure, Loaded, More } from "../ui/states";
import { Exact, Text } from "../ui/text";
import { CancelRun, RetryRun, isLive } from "./actions";
import { Budget } from "./Budget";
import { Drawing } from "./Drawing";
import { Effects } from "./Effects";
import { Descent, Tree } from "./Family";
import { useFamily, useRun } from "./reading";
import { ForApprover, ForAuditor } from "./Reduced";
import { Steps } from "./Steps";
import { Events, useEvents } from "./Timeline";
import { Undo, stands } from "./Undo";
import { Waits } from "./Waits";
import { Waterfall } from "./Waterfall";
import { WholeId } from "./WholeId";

type Run = Schemas["Run"];

const hasGraph = (run: Run) => !run.undoes.length && !run.graph.startsWith("mcp:");

export function RunPage({ id, tab = "timeline" }: { id: string; tab?: string }) {
  useTitle(`Run ${id.slice(0, 8)}`);
  if (useSession().me.read_only)
    return (
      <div className="stack">
        <h1>
          Run <span className="id">{id.slice(0, 8)}</span>
        </h1>
        <ForAuditor id={id} />
      </div>
    );
  return (
    <WholeId of={id}>
      <Page id={id} tab={tab} />
    </WholeId>
  );
}

function Page({ id, tab }: { id: string; tab: string }) {
  const query = useRun(id);
  const run = query.data;
  return (
    <div className="stack">
      <header className="heading">
        <h1>
          <Link to="/runs">Runs</Link> / <span className="id">{id.slice(0, 8)}</span>{" "}
          <span role="status">{run && <Status of={run.status} />}</span>
        </h1>
        {run && !run.limited && <Actions run={run} />}
      </header>
      <Loaded query={query}>{(it) => (it.limited ? <ForApprover run={it} /> : <Details run={it} tab={tab} />)}</Loaded>
    </div>
  );
}

function Actions({ run }: { run: Run }) {
  const family = useFamily(run.id).data;
  const ours = [...run.effects.filter((it) => it.thread === run.thread), ...(family?.inherited ?? [])];
  // Undoing leaves the thread's last run as it is, and a run whose effects were undone from outside cannot go on.
  const wasUndone = ours.some((it) => it.undone_by && !ours.some(({ id }) => id === it.undone_by));
  const canRetry = run.status === "failed" && family?.last_run === run.id && !wasUndone;
  return (
    <div className="buttons">
      <Undo kind="runs" id={run.id} isOffered={ours.some(stands)} />
      <CancelRun id={run.id} isOffered={isLive(run)} />
      <RetryRun run={run} isOffered={canRetry} />
    </div>
  );
}

function ErrorBanner({ run, error }: { run: Run; error: Schemas["RunProblem"] }) {
  const lastRun = useFamily(run.id).data?.last_run;
  const place = error.node && <Exact>{error.node}</Exact>;
  return (
    <div className="notice bad stack failure">
      <strong>
        It failed
        {place && <> in {hasGraph(run) ? <Link to={`/runs/${run.id}/state`}>{place}</Link> : place}</>}
        {run.attempts > 1 && `, at attempt ${run.attempts}`}.
      </strong>
      <Text>{error.message}</Text>
      {hasGraph(run) && lastRun && lastRun !== run.id && (
        <p>Its conversation has moved on, so it cannot be retried. You can fork it from a step.</p>
      )}
      {error.traceback && (
        <details>
          <summary>Traceback</summary>
          <Exact>{error.traceback}</Exact>
        </details>
      )}
    </div>
  );
}

function Details({ run, tab }: { run: Run; tab: string }) {
  const refresh = useRefresh();
  const [events, family] = [useEvents(run.thread, run.id), useFamily(run.id)];
  useThread(events.data && run.thread, events.data?.at(-1)?.seq ?? 0, ({ action }) => action === "token" || refresh());
  const tabs: Record<string, ReactNode> = {
    Timeline: (
      <>
        <Loaded query={events}>{(found) => <Events of={found} />}</Loaded>
        <More of={events} label="Later events" />
      </>
    ),
    ...(hasGraph(run) && { Graph: <Drawing run={run} />, State: <Steps run={run} /> }),
    Trace: <Waterfall run={run} />,
  };
  const shown = Object.keys(tabs).find((name) => name.toLowerCase() === tab) ?? "Timeline";
  return (
    <>
      <Failure error={family.error} retry={family.refetch} />
      {family.data && <Descent run={run} family={family.data} />}
      <Waits of={run.waits} showsNodes />
      {run.error && <ErrorBanner run={run} error={run.error} />}
      <div className="run">
        <section className="card stack">
          <nav className="tabs" aria-label="Views of the run">
            {Object.keys(tabs).map((name) => (
              <Link key={name} to={`/runs/${run.id}/${name.toLowerCase()}`} aria-current={name === shown}>
                {name}
              </Link>
            ))}
          </nav>
          {tabs[shown]}
        </section>
        <div className="stack">
          <section className="card" aria-label="About the run">
            <Facts
              of={{
                Request: run.request && <Text>{run.request}</Text>,
                Graph: <Text>{run.graph}</Text>,
                Thread: (
                  <Link to={withQuery("/playground", { graph: run.graph, thread: run.thread })}>
                    <Text>{run.thread}</Text>
                  </Link>
                ),
                "Asked by": <Text>{run.requester}</Text>,
                Began: <When at={run.created_at} />,
                Attempts: run.attempts > 1 && run.attempts,
                "Request id": run.request_id && <Exact>{run.request_id}</Exact>,
                Policy: <span className="id">{run.policy_hash.slice(0, 12)}</span>,
              }}
            />
          </section>
          {family.data && <Tree run={run} family={family.data} />}
          <Effects run={run.id} of={run.effects} inherited={family.data?.inherited} />
          <Budget run={run} />
        </div>
      </div>
    </>
  );
}
