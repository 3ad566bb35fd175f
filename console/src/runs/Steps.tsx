import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { usePages } from "../session";
import { Changes } from "../ui/Changes";
import { When } from "../ui/parts";
import { Empty, Loaded, More } from "../ui/states";
import { Exact, Value, isRecord } from "../ui/text";
import { ForkRun } from "./actions";

type Checkpoint = Schemas["Checkpoint"];

export function Steps({ run }: { run: Schemas["Run"] }) {
  const checkpoints = usePages(["checkpoints", run.id], (api, cursor) =>
    api.GET("/v1/checkpoints", { params: { query: { thread: run.thread, run: run.id, cursor, limit: 25 } } }),
  );
  return (
    <Loaded query={checkpoints}>
      {(newestFirst) => (
        <div className="steps">
          {!newestFirst.length && <Empty title="This run has no state" />}
          <More of={checkpoints} label="Earlier steps" />
          {newestFirst
            .filter((it) => it.next.length)
            .toReversed()
            .map((it) => (
              <Step
                key={it.id}
                thread={run.thread}
                before={it}
                after={newestFirst.find((next) => next.parent_id === it.id)}
              />
            ))}
        </div>
      )}
    </Loaded>
  );
}

/** A message has a dozen fields, most of them empty. */
function withoutBlanks(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(withoutBlanks);
  if (!isRecord(value)) return value;
  const isMessage = "content" in value && "additional_kwargs" in value;
  const isBlank = (it: unknown) => ["null", "{}", "[]", '""'].includes(JSON.stringify(it));
  const kept = Object.entries(value).filter(([, it]) => !(isMessage && isBlank(it)));
  return Object.fromEntries(kept.map(([name, it]) => [name, withoutBlanks(it)]));
}

function Step({ thread, before, after }: { thread: string; before: Checkpoint; after?: Checkpoint }) {
  const [isOpen, setOpen] = useState(false);
  const [old, now] = isOpen ? [before.values, after?.values].map(withoutBlanks) : [];
  return (
    <details onToggle={(event) => event.target === event.currentTarget && setOpen(event.currentTarget.open)}>
      <summary>
        <span className="label">{before.step < 0 ? "Input" : `Step ${before.step + 1}`}</span>
        <Exact>{before.next.join(", ")}</Exact>
        <When at={before.created_at} isBrief />
      </summary>
      {isOpen && (
        <div className="stack">
          {after ? (
            <Changes before={old} after={now} otherwise="It changed nothing." />
          ) : (
            <p className="quiet">It has not finished.</p>
          )}
          {Object.entries({ before: old, after: now }).map(
            ([when, state]) =>
              state !== undefined && (
                <details key={when}>
                  <summary>The whole state {when}</summary>
                  <Value of={state} />
                </details>
              ),
          )}
          <div className="buttons">
            <ForkRun thread={thread} checkpoint={before.id} />
          </div>
        </div>
      )}
    </details>
  );
}
