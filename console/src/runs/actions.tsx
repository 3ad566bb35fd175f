import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { byId, useMove } from "../session";
import { guard } from "../ui/guard";
import { Dialog, Dismiss, submitting } from "../ui/parts";
import { Failure, Loaded } from "../ui/states";
import { Outdated, isRefusedAs } from "./Outdated";
import { useRun } from "./reading";
import { Plan, usePlan } from "./Undo";

export const isLive = ({ status }: Schemas["Run"]) => ["queued", "running", "waiting"].includes(status);

/** An open dialog stays though the run ends, so that whoever pressed second is told so. */
export function CancelRun({ id, isOffered = true }: { id: string; isOffered?: boolean }) {
  const [isAsking, setAsking] = useState(false);
  return (
    <>
      {isOffered && <button onClick={() => setAsking(true)}>Cancel the run</button>}
      {isAsking && (
        <Dialog title="Cancel this run?" onClose={() => setAsking(false)}>
          <Cancellation id={id} onDone={() => setAsking(false)} />
        </Dialog>
      )}
    </>
  );
}

function Cancellation({ id, onDone }: { id: string; onDone: () => void }) {
  const [run, plan] = [useRun(id), usePlan("runs", id)];
  const [isUndoing, setUndoing] = useState(false);
  const cancel = useMove((api, _: void) =>
    api.POST("/v1/runs/{id}/cancel", {
      ...byId(id),
      body: { undo: isUndoing, plan: isUndoing ? plan.data!.id : null },
    }),
  );
  const isStale = isRefusedAs(cancel.error, "plan_changed");
  const isUndo = !!run.data?.undoes.length;
  const isByPolicy = !!run.data?.undo_on.includes("cancelled");
  const hasSteps = !isUndo && !!plan.data?.steps.length;
  const isBarred = isUndoing && (!hasSteps || !!plan.data?.obstacle);
  return (
    <form className="stack" onSubmit={submitting(() => cancel.mutate(undefined, { onSuccess: onDone }))}>
      <Loaded query={run}>
        {() => (
          <p>
            It sends nothing more, and what it waits for is withdrawn.{" "}
            {isUndo
              ? "What it has yet to undo goes to the inbox, for an operator."
              : isByPolicy
                ? "Its policy then has its effects undone."
                : !isUndoing && "What it has already done is not undone."}
          </p>
        )}
      </Loaded>
      {(hasSteps || isUndoing) && !isByPolicy && (
        <label className="choice">
          <input type="checkbox" checked={isUndoing} onChange={({ target }) => setUndoing(target.checked)} />
          Also undo what it has done
        </label>
      )}
      {(isUndoing || (isByPolicy && hasSteps)) && (
        <Plan of={isByPolicy ? { ...plan.data!, obstacle: null } : plan.data!} except={id} />
      )}
      <Outdated error={cancel.error} isStale={isStale} lookAgain={() => plan.refetch().then(cancel.reset)}>
        Things have changed since this was shown, so the run was not cancelled.
      </Outdated>
      <div className="buttons">
        <Dismiss>{run.data && !isLive(run.data) ? "Close" : "Keep it"}</Dismiss>
        {run.data && !plan.isPending && (
          <button
            key={String(isUndoing)}
            className="danger"
            disabled={cancel.isPending || isBarred || (isStale && isUndoing)}
          >
            {isUndoing ? "Cancel and undo" : "Cancel it"}
          </button>
        )}
      </div>
    </form>
  );
}

/** The request names the attempt on show, and each attempt has a new button, which is locked for a moment. */
export function RetryRun({ run, isOffered }: { run: Schemas["Run"]; isOffered: boolean }) {
  const retry = useMove((api, attempt: number) =>
    api.POST("/v1/runs/{id}/retry", { ...byId(run.id), body: { attempt } }),
  );
  return (
    <div className="buttons" ref={guard}>
      {isRefusedAs(retry.error, "stale_attempt", "not_failed") ? (
        <p className="notice" role="alert">
          It had just been retried, so this did not retry it again.
        </p>
      ) : (
        <Failure error={retry.error} />
      )}
      {isOffered && (
        <button
          key={run.attempts}
          className="primary"
          disabled={retry.isPending}
          onClick={() => retry.mutate(run.attempts)}
        >
          Retry
        </button>
      )}
    </div>
  );
}
