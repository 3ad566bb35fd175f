import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { go } from "../address";
import { byId, useMove, useRead } from "../session";
import { Dialog, Dismiss, JsonField, RunLink, jsonIn, submitting } from "../ui/parts";
import { Loaded } from "../ui/states";
import { RelativeLine } from "./Family";
import { Outdated, isRefusedAs } from "./Outdated";

interface Props {
  run: Schemas["Run"];
  step: Schemas["Step"];
}

export function ForkRun(props: Props) {
  const [isAsking, setAsking] = useState(false);
  return (
    <>
      <button onClick={() => setAsking(true)}>Fork from before this step</button>
      {isAsking && (
        <Dialog title="Run the thread again from here?" onClose={() => setAsking(false)}>
          <Confirmation {...props} />
        </Dialog>
      )}
    </>
  );
}

/** The thread is read once. If it has a newer run by the time of the press, the server forks nothing. */
function Confirmation({ run, step }: Props) {
  const seen = useRead(["before a fork", run.id], (api) => api.GET("/v1/runs/{id}/family", byId(run.id)), {
    staleTime: "static",
    gcTime: 0,
  });
  const fork = useMove((api, form: FormData) => {
    const { thread } = run;
    const update = jsonIn(form.get("update"));
    return api.POST("/v1/forks", {
      body: { thread, checkpoint: step.checkpoint, update, last_run: seen.data!.last_run },
    });
  });
  const isStale = isRefusedAs(fork.error, "thread_moved", "thread_busy");
  const moving = seen.data?.runs.find((it) => ["queued", "running"].includes(it.status));
  return (
    <form
      className="stack"
      onSubmit={submitting((form) => fork.mutate(form, { onSuccess: (it) => go(`/runs/${it.id}`) }))}
    >
      <Loaded query={seen}>{(family) => <Consequences run={run} family={family} />}</Loaded>
      {moving && (
        <p className="notice warn">
          Run <RunLink id={moving.id} /> is under way. Let it stop, or cancel it, before you fork.
        </p>
      )}
      <JsonField label="A change to the state, as JSON (optional)" name="update" />
      <Outdated error={fork.error} isStale={isStale} lookAgain={() => seen.refetch().then(fork.reset)}>
        The conversation has moved on since this was shown, so nothing was forked.
      </Outdated>
      <div className="buttons">
        <Dismiss>Not now</Dismiss>
        {seen.data && !moving && (
          <button className="primary" disabled={fork.isPending || isStale}>
            Fork
          </button>
        )}
      </div>
    </form>
  );
}

const SHOWN = 5;

function Consequences({ run, family: { runs } }: { run: Schemas["Run"]; family: Schemas["Family"] }) {
  const staying = new Set<string | null>([run.id]);
  for (const it of runs.toReversed()) if (staying.has(it.id)) staying.add(it.follows);
  const leaving = runs.filter((it) => it.is_current && !staying.has(it.id));
  const waiting = runs.find((it) => it.status === "waiting");
  const isCurrent = runs.some((it) => it.id === run.id && it.is_current);
  const others = leaving.length === 1 ? "this other run" : `these ${leaving.length} other runs`;
  return (
    <>
      <p>
        A new run goes on from here, and so does the conversation.{" "}
        {isCurrent ? "This step and the rest of this run leave its current line" : "It leaves its current line"}
        {leaving.length ? `, with ${others}:` : "."}
      </p>
      {leaving.length > 0 && (
        <ul className="effects" aria-label="Runs that leave the current line">
          {leaving.slice(0, SHOWN).map((it) => (
            <li key={it.id}>
              <RelativeLine of={it} />
            </li>
          ))}
          {leaving.length > SHOWN && <li className="quiet">and {leaving.length - SHOWN} later ones</li>}
        </ul>
      )}
      <p>Nothing is deleted. What leaves stays under “Runs of this thread”, where you can open it and fork it again.</p>
      <p>
        What was sent is not undone. An effect with a key is not sent again; for one without, an operator is asked first
        whether it is new.
      </p>
      {waiting && (
        <p className="notice warn">
          Run <RunLink id={waiting.id} /> is waiting, and will be cancelled.
        </p>
      )}
    </>
  );
}
