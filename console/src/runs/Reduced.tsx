// A run's page for those who may not read its conversation.
import type { Schemas } from "@counterfoil/client";
import { useEffect } from "react";
import { usePages, useRefresh } from "../session";
import { Facts, When } from "../ui/parts";
import { Empty, Loaded, More } from "../ui/states";
import { Text } from "../ui/text";
import { isLive } from "./actions";
import { Effects } from "./Effects";
import { Waits } from "./Waits";

/** She cannot follow its thread, so it is read again until it ends. */
export function ForApprover({ run }: { run: Schemas["Run"] }) {
  const [refresh, isMoving] = [useRefresh(), isLive(run)];
  useEffect(() => {
    const timer = isMoving ? setInterval(refresh, 3000) : undefined;
    return () => clearInterval(timer);
  }, [isMoving, refresh]);
  return (
    <div className="stack narrow">
      <p className="notice">
        You see the parts of this run that need your role. The rest is for the person who began the conversation, and
        for operators.
      </p>
      <Waits of={run.waits} />
      {run.status === "waiting" && !run.waits.length && (
        <p className="notice">It waits for something else, not for you.</p>
      )}
      {run.error && <p className="notice bad">It stopped with an error. An operator can read why.</p>}
      <Effects run={run.id} of={run.effects} inWords />
      <section className="card" aria-label="About the run">
        <Facts of={{ "Asked by": <Text>{run.requester}</Text>, Began: <When at={run.created_at} /> }} />
      </section>
    </div>
  );
}

/** An auditor may read the ledger and no run, so this is what the ledger has of one. `id` may be a short one. */
export function ForAuditor({ id }: { id: string }) {
  const query = usePages(["effects of", id], (api, cursor) =>
    api.GET("/v1/effects", { params: { query: { search: id, cursor, limit: 50 } } }),
  );
  return (
    <div className="stack narrow">
      <p className="notice">As an auditor you see what the ledger has of this run, and not its conversation.</p>
      <Loaded query={query}>
        {(found) => {
          const byRun = Map.groupBy(found.toReversed(), (it) => it.run_id);
          const [run, other] = [...byRun.keys()].filter((it) => it.startsWith(id.toLowerCase()));
          if (other) return <Empty title={`More than one id begins with ${id}`}>Give more of the id.</Empty>;
          if (!run) return <Empty title="The ledger has no effect of a run with this id" />;
          return <Effects run={run} of={byRun.get(run)!} shown={Infinity} inWords />;
        }}
      </Loaded>
      <More of={query} label="Earlier effects" />
    </div>
  );
}
