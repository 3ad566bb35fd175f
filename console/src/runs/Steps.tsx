import type { Schemas } from "@counterfoil/client";
import { useEffect, useRef, useState } from "react";
import { useFilters } from "../address";
import { RunLink, When, toneOf } from "../ui/parts";
import { Empty, Loaded } from "../ui/states";
import { Exact, Text } from "../ui/text";
import { ForkRun } from "./Fork";
import { START, isOrigin, isStop, markOf, useFamily, useSteps, type Call, type Task } from "./reading";
import { StepState } from "./StepState";

type Step = Schemas["Step"];

/** Where a task ran. */
interface Place {
  run: Schemas["Run"];
  ns: string;
  step: Step;
}

export const NotWhole = () => (
  <p className="notice">Earlier steps have been pruned, or are too many to show. The timeline names them all.</p>
);

export function Steps({ run }: { run: Schemas["Run"] }) {
  return (
    <Loaded query={useSteps(run.id)}>
      {(call) => (
        <>
          {!call.is_whole && <NotWhole />}
          {call.is_whole && !call.steps.length && <Empty title="This run has taken no step" />}
          <StepsOf run={run} call={call} />
        </>
      )}
    </Loaded>
  );
}

const StepsOf = ({ run, call }: { run: Schemas["Run"]; call: Call }) => (
  <div className="steps">
    {call.steps.map((step) => (
      <Tasks key={step.checkpoint} of={step.tasks} place={{ run, ns: call.ns, step }} />
    ))}
  </div>
);

const SHOWN = 20;

/** Of many, the first few are shown, and the first few that stopped the run. */
function Tasks({ of, place, areCalled = false }: { of: Task[]; place: Place; areCalled?: boolean }) {
  const [isAll, setAll] = useState(false);
  const stops = [...of.filter((it) => it.status === "failed"), ...of.filter((it) => it.status === "waiting")];
  const shown = new Set(isAll ? of : [...of.slice(0, SHOWN), ...stops.slice(0, SHOWN)]);
  const namesakes = Map.groupBy(of, (it) => it.node);
  return (
    <>
      {of.map((task, at) => {
        if (!shown.has(task)) return;
        const alike = namesakes.get(task.node)!;
        return (
          <TaskRow
            key={alike.length > 1 ? task.id : task.node}
            {...{ task, place }}
            isCalled={areCalled}
            isFirst={at === 0}
            turn={alike.length > 1 ? `${alike.indexOf(task) + 1} of ${alike.length}` : undefined}
            opens={task === stops[0]}
          />
        );
      })}
      {shown.size < of.length && (
        <button className="more" onClick={() => setAll(true)}>
          Show all {of.length}
        </button>
      )}
    </>
  );
}

interface RowProps {
  task: Task;
  place: Place;
  isCalled: boolean;
  isFirst: boolean;
  turn?: string;
  /** Whether it is open until someone closes it. */
  opens: boolean;
}

function TaskRow({ task, place, isCalled, isFirst, turn, opens }: RowProps) {
  const { run, ns, step } = place;
  const [{ at }] = useFilters();
  const isNamed = isFirst && !isCalled && at === step.checkpoint;
  const [chosen, choose] = useState<boolean>();
  const isOpen = chosen ?? (isNamed || (opens && isStop(task)));
  const row = useRef<HTMLDetailsElement>(null);
  useEffect(() => void (isNamed && row.current?.scrollIntoView({ block: "nearest" })), [isNamed]);
  const family = useFamily(run.id).data;
  const isForkable = !ns && !isCalled;
  const forks = family?.runs.filter((it) => isForkable && it.parent?.checkpoint === step.checkpoint) ?? [];
  const isInput = task.node === START;
  const inside = task.subgraphs.length + task.tasks.length;
  return (
    <details
      ref={row}
      open={isOpen}
      className={task.status}
      onToggle={({ target, currentTarget }) => target === currentTarget && choose(currentTarget.open)}
    >
      <summary>
        <span className="label">{isCalled ? "Task" : isInput || !step.number ? "Input" : `Step ${step.number}`}</span>
        {!isInput && <Exact>{task.node}</Exact>} {turn && <span className="quiet">{turn}</span>}{" "}
        {task.status !== "done" && <span className={`status ${toneOf(task.status)}`}>{markOf(task)}</span>}{" "}
        {inside > 0 && task.status === "done" && <span className="quiet">· has steps inside</span>}{" "}
        {isFirst && forks.length > 0 && <span className="status plain">forked here</span>}
        {isFirst && !isCalled && <When at={step.created_at} isBrief />}
      </summary>
      {isOpen && (
        <div className="stack">
          {task.error && isOrigin(task) && (
            <p className="notice bad">
              <Text>{task.error}</Text>
            </p>
          )}
          {task.subgraphs.map((call, number) => (
            <section key={call.ns} className="inside">
              <p className="label">Subgraph{task.subgraphs.length > 1 && `, call ${number + 1}`}</p>
              <StepsOf run={run} call={call} />
            </section>
          ))}
          {task.tasks.length > 0 && (
            <section className="inside steps">
              <Tasks of={task.tasks} place={place} areCalled />
            </section>
          )}
          <StepState run={run.id} {...{ ns, step, task, isCalled }} />
          {forks.map((it) => (
            <p key={it.id}>
              Run <RunLink id={it.id} /> was forked from before this step.
            </p>
          ))}
          {isForkable && family?.last_run && (
            <div className="buttons">
              <ForkRun run={run} step={step} />
            </div>
          )}
        </div>
      )}
    </details>
  );
}
