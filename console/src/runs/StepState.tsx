import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { useRead } from "../session";
import { Changes } from "../ui/Changes";
import { Loaded } from "../ui/states";
import { Exact, Value, isRecord } from "../ui/text";
import { START, isOrigin, type Task } from "./reading";

/** A message has a dozen fields, most of them empty. */
function withoutBlanks(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(withoutBlanks);
  if (!isRecord(value)) return value;
  const isMessage = "content" in value && "additional_kwargs" in value;
  const isBlank = (it: unknown) => ["null", "{}", "[]", '""'].includes(JSON.stringify(it));
  const kept = Object.entries(value).filter(([, it]) => !(isMessage && isBlank(it)));
  return Object.fromEntries(kept.map(([name, it]) => [name, withoutBlanks(it)]));
}

/** A checkpoint never changes, and what a task wrote changes only with its status. */
const useStateAt = (id: string, ns: string, checkpoint: string | null, task?: Task) =>
  useRead(
    ["state", id, ns, checkpoint, task?.id, task?.status],
    (api) =>
      api.GET("/v1/runs/{id}/state", {
        params: { path: { id }, query: { ns, checkpoint: checkpoint!, task: task?.id ?? undefined } },
      }),
    { staleTime: "static", enabled: !!checkpoint },
  );

const Labelled = ({ label, of }: { label: string; of: unknown }) => (
  <div>
    <p className="label">{label}</p>
    <Value of={withoutBlanks(of)} />
  </div>
);

function Whole({ when, of, opens = false }: { when: string; of: Schemas["StepState"]; opens?: boolean }) {
  const [isOpen, setOpen] = useState(opens);
  return (
    <details open={isOpen} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>The whole state {when}</summary>
      {isOpen && <Value of={withoutBlanks(of.values)} />}
      {of.unreadable.length > 0 && (
        <p className="quiet">
          This server lacks the graph that can read <Exact>{of.unreadable.join(", ")}</Exact>.
        </p>
      )}
    </details>
  );
}

interface Props {
  run: string;
  ns: string;
  step: Schemas["Step"];
  task: Task;
  isCalled: boolean;
}

/** A task that ran alone is shown by what it changed. Any other shares its step, so it is shown by what it wrote. */
export function StepState({ run, ns, step, task, isCalled }: Props) {
  const name = task.node === START ? "the input" : step.tasks.length > 1 ? `step ${step.number}` : task.node;
  const before = useStateAt(run, ns, step.checkpoint, task);
  const after = useStateAt(run, ns, isCalled ? null : step.next_checkpoint);
  return (
    <Loaded query={before}>
      {(old) => {
        const hasReturned = !!old.wrote && "return" in old.wrote;
        const isAlone = !isCalled && !hasReturned && step.tasks.length === 1 && !!step.next_checkpoint;
        return (
          <>
            {old.given !== null && !isCalled && <Labelled label="It was given" of={old.given} />}
            {hasReturned && <Labelled label="It returned" of={old.wrote!.return} />}
            {!isAlone && !hasReturned && old.wrote && <Labelled label="It wrote" of={old.wrote} />}
            {isAlone && (
              <Loaded query={after}>
                {(now) => (
                  <Changes
                    before={withoutBlanks(old.values)}
                    after={withoutBlanks(now.values)}
                    otherwise="It changed nothing."
                  />
                )}
              </Loaded>
            )}
            {!isCalled && <Whole when={`before ${name}`} of={old} opens={task.status === "failed" && isOrigin(task)} />}
            {after.data && <Whole when={`after ${name}`} of={after.data} />}
          </>
        );
      }}
    </Loaded>
  );
}
