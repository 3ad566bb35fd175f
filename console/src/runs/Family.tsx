import type { Schemas } from "@counterfoil/client";
import { Fragment } from "react";
import { Link } from "wouter";
import { withQuery } from "../address";
import { RunLink, Status } from "../ui/parts";
import { Text } from "../ui/text";
import type { Relative } from "./reading";

type Family = Schemas["Family"];

/** Where in its parent a fork set out. */
export const ForkPoint = ({ of: { parent, step } }: { of: Relative }) =>
  step === null ? (
    "a step that is no longer kept"
  ) : (
    <Link to={withQuery(`/runs/${parent!.run_id}/state`, { at: parent!.checkpoint! })}>
      {step ? `before step ${step}` : "the input"}
    </Link>
  );

export const RelativeLine = ({ of, isThis }: { of: Relative; isThis?: boolean }) => (
  <>
    <span className="line">
      {isThis ? <strong className="id">{of.id.slice(0, 8)}</strong> : <RunLink id={of.id} />}
      <Status of={of.status} />
    </span>
    {of.request && (
      <span className="brief">
        <Text>{of.request}</Text>
      </span>
    )}
  </>
);

const Links = ({ to }: { to: Relative[] }) =>
  to.map((it, at) => (
    <Fragment key={it.id}>
      {at > 0 && ", "}
      <RunLink id={it.id} />
    </Fragment>
  ));

/** What a run came from, and what has come of it since. */
export function Descent({ run, family }: { run: Schemas["Run"]; family: Family }) {
  const self = family.runs.find((it) => it.id === run.id);
  const children = (kind: string) =>
    family.runs.filter(({ parent }) => parent?.run_id === run.id && parent.kind === kind);
  const [forks, undos, sequels] = ["fork", "undo", "continuation"].map(children);
  const { parent } = run;
  const sentences = [
    parent?.kind === "fork" && (
      <>
        This is a fork of run <RunLink id={parent.run_id} />
        {self && (
          <>
            , from <ForkPoint of={self} />
          </>
        )}
      </>
    ),
    parent && parent.kind !== "fork" && (
      <>
        This run {parent.kind === "undo" ? "was begun to undo effects of" : "took over the last step of"} run{" "}
        <RunLink id={parent.run_id} />
      </>
    ),
    forks.length > 0 && (
      <>
        It was forked as <Links to={forks} />
      </>
    ),
    sequels.length > 0 && (
      <>
        Its last step was taken over by <Links to={sequels} />
      </>
    ),
    undos.length > 0 && (
      <>
        Undoing its effects was left to <Links to={undos} />
      </>
    ),
    self && !self.is_current && parent?.kind !== "undo" && family.last_run && (
      <>
        A fork has taken it off the conversation's current line, which ends at <RunLink id={family.last_run} />
      </>
    ),
  ].filter(Boolean);
  if (!sentences.length) return;
  return (
    <p className="notice descent">
      {sentences.map((it, at) => (
        <Fragment key={at}>{it}. </Fragment>
      ))}
    </p>
  );
}

const SHOWN = 15;

/** A thread's turns are one list, and each fork or undo begins a list of its own under its parent. */
export function Tree({ run, family }: { run: Schemas["Run"]; family: Family }) {
  if (family.runs.length < 2) return;
  const here = family.runs.findIndex((it) => it.id === run.id);
  const hasBranches = family.runs.some((it) => it.parent);
  const kept = family.runs.filter(
    (_, at) => (hasBranches && family.runs.length <= 100) || Math.abs(at - here) <= SHOWN / 2,
  );
  const ids = new Set(kept.map((it) => it.id));
  const after = Map.groupBy(kept, (it) => (ids.has(it.follows!) ? it.follows : null));
  const branches = ({ parent }: Relative) => !!parent && parent.kind !== "continuation";

  function line(first: Relative) {
    const turns = [first];
    for (const it of turns) turns.push(...(after.get(it.id)?.filter((next) => !branches(next)) ?? []));
    return (
      <ol key={first.id}>
        {turns.map((it) => (
          <li key={it.id}>
            <div aria-current={it.id === run.id} className={it.is_current ? "is-current" : undefined}>
              {branches(it) && (
                <span className="quiet">
                  {it.parent!.kind === "undo" ? (
                    "Undo"
                  ) : (
                    <>
                      Fork from <ForkPoint of={it} />
                    </>
                  )}
                </span>
              )}
              <RelativeLine of={it} isThis={it.id === run.id} />
              {hasBranches && it.id === family.last_run && <span className="quiet">The conversation is here now</span>}
              {!it.is_current && it.parent?.kind !== "undo" && family.last_run && (
                <span className="quiet">Off the current line</span>
              )}
            </div>
            {after.get(it.id)?.filter(branches).map(line)}
          </li>
        ))}
      </ol>
    );
  }

  return (
    <section className="card stack tree" aria-labelledby="tree">
      <h2 id="tree">Runs of this thread</h2>
      {after.get(null)?.map(line)}
      {kept.length < family.runs.length && <Link to={withQuery("/runs", { thread: run.thread })}>All of its runs</Link>}
    </section>
  );
}
