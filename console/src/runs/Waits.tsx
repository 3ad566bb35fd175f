import type { Schemas } from "@counterfoil/client";
import { Link } from "wouter";
import { When, duration, useNow } from "../ui/parts";
import { Exact, Text } from "../ui/text";

type Wait = Schemas["Wait"];

/** For each kind: what it is called, where its subject is shown, and what its deadline means. */
const KINDS: Record<Wait["kind"], { words: (it: Wait) => string; page?: string; ends?: string }> = {
  approval: { words: (it) => `an approval of ${it.name}`, page: "/inbox/approval", ends: "It expires" },
  question: { words: (it) => `an answer${it.node ? ` in ${it.node}` : ""}`, page: "/inbox/question" },
  effect: { words: (it) => `the outcome of ${it.name}`, page: "/inbox/effect" },
  shared_effect: { words: (it) => `the outcome of another run's ${it.name}` },
  accepted_effect: { words: (it) => `the service to finish ${it.name}`, page: "/ledger", ends: "It becomes unknown" },
  timer: { words: (it) => `a timer in ${it.node}`, ends: "It fires" },
  signal: { words: (it) => `the signal ${it.name}`, ends: "It times out" },
  stuck_undo: { words: (it) => `a stuck undo of ${it.name}`, page: "/inbox/stuck" },
};

export const wordsFor = (wait: Wait) => KINDS[wait.kind].words(wait);

/** Whether it ends without a person. */
export const isUnattended = ({ kind }: Wait) => ["timer", "signal", "accepted_effect", "shared_effect"].includes(kind);

export function Deadline({ of: { kind, until } }: { of: Wait }) {
  const now = useNow();
  if (!until) return;
  const left = Date.parse(until) - now;
  return (
    <>
      {KINDS[kind].ends} at <When at={until} />, {left >= 1000 ? `in ${duration(left)}` : "which has come"}.
    </>
  );
}

function Notice({ of, showsNode }: { of: Wait; showsNode: boolean }) {
  const hasPlace = showsNode && of.node && !["question", "timer"].includes(of.kind); // Their words name it.
  const { page } = KINDS[of.kind];
  const words = <Text>{wordsFor(of)}</Text>;
  const isStuck = of.kind === "stuck_undo";
  return (
    <p className={`notice ${isStuck ? "bad" : isUnattended(of) ? "busy" : "warn"}`}>
      {isStuck ? "It left" : "Waiting for"} {page ? <Link to={`${page}/${of.id}`}>{words}</Link> : words}
      {hasPlace && (
        <>
          , in <Exact>{of.node}</Exact>
        </>
      )}
      . <Deadline of={of} />
    </p>
  );
}

const SHOWN = 10;

export const Waits = ({ of, showsNodes = false }: { of: Wait[]; showsNodes?: boolean }) => (
  <>
    {of.slice(0, SHOWN).map((it) => (
      <Notice key={`${it.kind}/${it.id}`} of={it} showsNode={showsNodes} />
    ))}
    {of.length > SHOWN && <p className="quiet">It waits for {of.length - SHOWN} more.</p>}
  </>
);
