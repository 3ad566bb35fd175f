import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { go } from "../address";
import { byId, useMove } from "../session";
import { Dialog, Dismiss, JsonField, jsonIn, submitting } from "../ui/parts";
import { Failure } from "../ui/states";

export const isLive = ({ status }: Schemas["Run"]) => ["queued", "running", "waiting"].includes(status);

export function CancelRun({ id }: { id: string }) {
  const [isAsking, setAsking] = useState(false);
  const cancel = useMove((api, _: void) => api.POST("/v1/runs/{id}/cancel", { ...byId(id), body: {} as never }));
  return (
    <>
      <button onClick={() => setAsking(true)}>Cancel the run</button>
      {isAsking && (
        <Dialog title="Cancel this run?" onClose={() => setAsking(false)}>
          <p>It sends nothing more, and what it waits for is withdrawn. What it has already done is not undone.</p>
          <Failure error={cancel.error} />
          <div className="buttons">
            <Dismiss>Keep it</Dismiss>
            <button className="danger" disabled={cancel.isPending} onClick={() => cancel.mutate()}>
              Cancel it
            </button>
          </div>
        </Dialog>
      )}
    </>
  );
}

export function RetryRun({ id }: { id: string }) {
  const retry = useMove((api, _: void) => api.POST("/v1/runs/{id}/retry", { ...byId(id), body: {} }));
  return (
    <>
      <button className="primary" disabled={retry.isPending} onClick={() => retry.mutate()}>
        Retry
      </button>
      <Failure error={retry.error} />
    </>
  );
}

export function ForkRun({ thread, checkpoint }: { thread: string; checkpoint: string }) {
  const [isAsking, setAsking] = useState(false);
  const fork = useMove((api, form: FormData) =>
    api.POST("/v1/forks", { body: { thread, checkpoint, update: jsonIn(form.get("update")) } }),
  );
  return (
    <>
      <button onClick={() => setAsking(true)}>Fork from before this step</button>
      {isAsking && (
        <Dialog title="Run the thread again from here?" onClose={() => setAsking(false)}>
          <form
            className="stack"
            onSubmit={submitting((form) => fork.mutate(form, { onSuccess: (run) => go(`/runs/${run.id}`) }))}
          >
            <p>
              This begins a new run, and cancels one that is waiting. An effect with a key is neither undone nor sent
              again. For one without a key, an operator is asked first whether it is new.
            </p>
            <JsonField label="A change to the state, as JSON (optional)" name="update" />
            <Failure error={fork.error} />
            <div className="buttons">
              <Dismiss>Not now</Dismiss>
              <button className="primary" disabled={fork.isPending}>
                Fork
              </button>
            </div>
          </form>
        </Dialog>
      )}
    </>
  );
}
