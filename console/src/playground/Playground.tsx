import { Link } from "wouter";
import { go, useFilters, useTitle, withQuery } from "../address";
import { useRead } from "../session";
import { Empty, Failure, Loaded, Loading } from "../ui/states";
import { Exact } from "../ui/text";
import { Composer } from "./Composer";
import { Conversation } from "./Conversation";
import { Conversations } from "./Conversations";
import { useLastRun } from "./lastRun";

export function Playground() {
  useTitle("Playground");
  const [{ graph: chosen, thread }, change] = useFilters();
  const graphs = useRead(["graphs"], (api) => api.GET("/v1/graphs"));
  const last = useLastRun(thread);
  // A conversation goes on with its own graph, whatever the address says.
  const graph = thread ? (last.graph ?? chosen) : (chosen ?? graphs.data?.[0]?.name);
  return (
    <div className={thread ? "playground has-thread" : "playground"}>
      <header className="heading">
        <h1>Playground</h1>
        <div className="buttons">
          {thread ? (
            <>
              <Exact>{graph ?? ""}</Exact>
              <button onClick={() => go(withQuery("/playground", { graph }))}>New conversation</button>
            </>
          ) : (
            <select aria-label="Graph" value={graph} onChange={(it) => change({ graph: it.target.value })}>
              {graphs.data?.map(({ name }) => (
                <option key={name}>{name}</option>
              ))}
            </select>
          )}
        </div>
      </header>
      <div className="stack stage">
        {!thread ? (
          <Loaded query={graphs}>
            {() => <Empty title="A new conversation">These are real runs: what they send is really sent.</Empty>}
          </Loaded>
        ) : (
          <>
            <Link className="to-list" to={withQuery("/playground", { graph })}>
              ← Your conversations
            </Link>
            <Failure error={last.error} retry={last.refetch} />
            {last.run ? (
              <Conversation key={thread} run={last.run} />
            ) : last.hasNone ? (
              <Empty title="Nothing has been said here yet" />
            ) : (
              !last.error && <Loading />
            )}
          </>
        )}
        {graph && (
          <Composer {...{ graph, thread }} run={last.run} onStarted={(name) => change({ graph, thread: name })} />
        )}
      </div>
      <Conversations open={thread} />
    </div>
  );
}
