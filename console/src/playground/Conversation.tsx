import type { Messages } from "@counterfoil/client";
import { useEffect, useRef, useState } from "react";
import { Link } from "wouter";
import { ApprovalCard } from "../cards/ApprovalCard";
import { EffectCard } from "../cards/EffectCard";
import { QuestionCard } from "../cards/QuestionCard";
import { CancelRun, isLive } from "../runs/actions";
import { Waits, isUnattended } from "../runs/Waits";
import { useRefresh, useThread } from "../session";
import { toneOf } from "../ui/parts";
import { Brief, Text } from "../ui/text";
import { STANDINGS, type Run } from "./lastRun";
import { Bubble, Readable, isHers, partsOf, requestInWords, textOf } from "./Output";

export function Conversation({ run }: { run: Run }) {
  const refresh = useRefresh();
  const [replies, setReplies] = useState<Record<string, string>>({});
  const [report, setReport] = useState<Messages.NoteReport | { value: unknown }>();
  // A new run has no state until it has begun, and the conversation so far should stay on show.
  const [kept, keep] = useState(run.output);
  if (run.output != null && run.output !== kept) keep(run.output);

  useThread(run.thread, 0, (message) => {
    if (message.action === "token") {
      const { message: reply, text } = message.payload;
      return setReplies((before) => ({ ...before, [reply]: (before[reply] ?? "") + text }));
    }
    if (message.action.startsWith("progress.")) return setReport(message.payload as Messages.NoteReport);
    // A reply that a crash cut short is written again.
    if (message.action === "run" && message.payload.status === "running") (setReplies({}), setReport(undefined));
    refresh();
  });

  const own = partsOf(run.output);
  const messages = own.messages ?? partsOf(kept).messages;
  const isMoving = run.status === "queued" || run.status === "running";
  const turn = own.messages?.slice(own.messages.findLastIndex(isHers) + 1).map(textOf) ?? [];
  const unsaved = Object.entries(replies).filter(([, text]) => isMoving && !turn.some((it) => it.startsWith(text)));
  const request = !own.messages?.some(isHers) && requestInWords(run.request);
  const asked = request && <Bubble of={{ role: "user", content: request }} />;
  const end = useRef<HTMLDivElement>(null);
  useEffect(() => void end.current?.scrollIntoView({ block: "nearest" }), [messages?.length, run.status, replies]);

  return (
    <>
      <div className="chat" role="log" aria-label="Conversation" aria-busy={isMoving}>
        {own.messages && asked}
        {messages?.map((it, at) => (
          <Bubble key={at} of={it} />
        ))}
        {!own.messages && asked}
        {unsaved.map(([reply, text]) => (
          <div key={reply} className="bubble ai draft">
            <Text>{text}</Text>
          </div>
        ))}
        {own.rest !== undefined && (
          <details className="card result" open={!own.messages?.some((it) => !isHers(it)) && !run.questions.length}>
            <summary>{own.messages ? "What else it holds" : run.status === "succeeded" ? "Result" : "So far"}</summary>
            <Readable of={own.rest} />
          </details>
        )}
      </div>
      <Cards key={run.id} run={run} />
      <Waits of={run.waits.filter(isUnattended)} />
      {run.error && (
        <details className="notice bad">
          <summary>It failed before it could finish. See what its developer needs to know</summary>
          <Text>{run.error.message}</Text>
        </details>
      )}
      <div className="buttons ending" ref={end}>
        <span className={`status ${toneOf(run.status)}`}>{STANDINGS[run.status]}</span>
        <Link className="quiet" to={`/runs/${run.id}`}>
          See its steps
        </Link>
        {isMoving && report && <Brief of={report.value} />}
        {isLive(run) && <CancelRun key={run.id} id={run.id} />}
      </div>
    </>
  );
}

/** What the run waits for a person to do. A card whose decision came too late stays, to say so. */
function Cards({ run }: { run: Run }) {
  const [held, setHeld] = useState<Record<string, typeof ApprovalCard | undefined>>({});
  const cards = new Map([
    ...run.approvals.map((it) => [it.id, ApprovalCard] as const),
    ...run.questions.map((it) => [it.id, QuestionCard] as const),
    ...run.effects.filter((it) => it.status === "unknown").map((it) => [it.id, EffectCard] as const),
    ...Object.entries(held).filter(([, Card]) => Card),
  ]);
  return (
    <div className="stack">
      {[...cards].map(
        ([id, Card]) =>
          Card && (
            <Card
              key={id}
              id={id}
              isInline
              onHold={(isHeld) => setHeld((before) => ({ ...before, [id]: isHeld ? Card : undefined }))}
            />
          ),
      )}
    </div>
  );
}
