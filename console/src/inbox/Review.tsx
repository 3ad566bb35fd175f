// Deciding several at once. Each is sent as its own decision on its own id, so each has its own result.
import { Refused } from "@counterfoil/client";
import { useEffect, useRef, useState } from "react";
import { UNTOUCHED, draftName, type Draft } from "../cards/Decision";
import { OutcomeBadge } from "../cards/Outcome";
import { byId, useRead, useRefresh, useSession } from "../session";
import { Changes } from "../ui/Changes";
import { useDraft, useDraftReader } from "../ui/drafts";
import { Dialog, Dismiss, submitting } from "../ui/parts";
import { inPlainWords, isRefusal } from "../ui/refusals";
import { Exact, Text, Value, isSame } from "../ui/text";
import { isSetback } from "./Following";
import { AT_ONCE, useQueue } from "./queue";
import { asDecided, titleOf, type Row } from "./rows";

type Result = "sending" | "recorded" | Error;

/** Whether sending it again could help, as after a lost connection or an expired session. */
const isWorthRetrying = (it?: Result) =>
  it instanceof Refused ? it.status <= 0 || it.status >= 500 || [401, 429].includes(it.status) : it instanceof Error;

export function Review({ of, onClose }: { of: Row[]; onClose: () => void }) {
  const { api } = useSession();
  const { decisions, choose } = useQueue();
  const refresh = useRefresh();
  const [rows, setRows] = useState(of);
  const [results, setResults] = useState<Record<string, Result>>();
  const [reason, setReason] = useState("");
  const top = useRef<HTMLParagraphElement>(null);
  // Reading begins at the top, and so does the account of what came of it.
  useEffect(() => top.current?.focus(), [!results]);

  const readDraft = useDraftReader<Draft>();
  const [, writeDraft] = useDraft(draftName(of[0]), UNTOUCHED);
  const reasonFor = (it: Row) => readDraft(draftName(it))?.reason.trim();
  // Approving here would send the values that she had begun to replace.
  const isBeingChanged = (it: Row) => !isSame(readDraft(draftName(it))?.values ?? it.arguments, it.arguments);
  const unfinished = rows.find(isBeingChanged);

  async function send(form: FormData) {
    const verb = form.get("verb") as "approve" | "reject";
    setResults(Object.fromEntries(rows.map((it) => [it.id, "sending"])));
    choose([]);
    const each = rows.map(async (row) => {
      const { id } = row;
      const body = { reason: reasonFor(row) || reason.trim() || null, rest_of_node: false };
      const result: Result = await api.data(api.POST(`/v1/approvals/{id}/${verb}`, { ...byId(id), body })).then(
        () => (decisions.follow(id), writeDraft(UNTOUCHED, draftName(row)), "recorded"),
        (error: Error) => error,
      );
      setResults((all) => ({ ...all, [id]: result }));
    });
    await Promise.all(each);
    refresh();
  }

  const count = (result: Result) => Object.values(results ?? {}).filter((it) => it === result).length;
  const setbacks = rows.filter((it) => isSetback(decisions.approvals[it.id])).length;
  const missed = count("sending") ? [] : rows.filter((it) => isWorthRetrying(results?.[it.id]));
  const these = rows.length === 1 ? "this one" : `these ${rows.length}`;
  return (
    <Dialog title={`${results ? "What came of" : "Review"} ${these}`} onClose={onClose}>
      <p ref={top} tabIndex={-1} role="status">
        {!results
          ? `Read each one. Your answer, at the end, is for exactly these. You can decide up to ${AT_ONCE} at once.`
          : count("sending")
            ? "Sending your decisions…"
            : `${count("recorded")} of ${rows.length} recorded.`}
        {setbacks > 0 && <strong> {setbacks} did not go as you approved.</strong>}
      </p>
      <ol className="review">
        {rows.map((it) => (
          <li key={it.id} className="stack">
            <header className="line">
              <h3>
                <Text>{titleOf(asDecided(it, decisions.approvals[it.id]))}</Text>
              </h3>
              {!results && rows.length > 1 && (
                <button
                  type="button"
                  onClick={({ detail }) => detail < 2 && setRows(rows.filter((other) => other !== it))}
                >
                  Leave out
                </button>
              )}
            </header>
            {results && <Account id={it.id} of={results[it.id]} />}
            {!results && isBeingChanged(it) && (
              <p className="notice warn">You began to change this one. That has to be finished on its own card.</p>
            )}
            <Request of={asDecided(it, decisions.approvals[it.id])} />
            {reasonFor(it) && (
              <p>
                <Text>{`Your reason for this one: ${reasonFor(it)}`}</Text>
              </p>
            )}
          </li>
        ))}
      </ol>
      {results ? (
        <div className="buttons decision">
          <Dismiss>Close</Dismiss>
          {missed.length > 0 && (
            <button type="button" className="primary" onClick={() => (setRows(missed), setResults(undefined))}>
              Try {missed.length} again
            </button>
          )}
        </div>
      ) : (
        <form className="stack" onSubmit={submitting(send)}>
          <label>
            Reason, for all of them (optional)
            <textarea rows={1} maxLength={2000} value={reason} onChange={({ target }) => setReason(target.value)} />
          </label>
          {unfinished && (
            <p className="notice warn">
              <Text>{`You began to change “${titleOf(unfinished)}”, so it cannot be approved here.`}</Text>
              {rows.length > 1 && " Leave it out to approve the rest."}
            </p>
          )}
          {/* New buttons for each new list, so that the guard holds them when they slide under the pointer. */}
          <div className="buttons" key={rows.length}>
            <Dismiss>Not now</Dismiss>
            <button name="verb" value="reject" className="danger">
              Reject {these}
            </button>
            <button name="verb" value="approve" className="primary" disabled={!!unfinished}>
              Approve {these}
            </button>
          </div>
        </form>
      )}
    </Dialog>
  );
}

const Request = ({ of }: { of: Row }) => (
  <>
    <section className="arguments" aria-label={`The exact arguments of ${titleOf(of)}`}>
      <Value of={of.arguments} />
    </section>
    {of.asked && (
      <div className="notice warn stack">
        An approver has changed what was asked for.
        <Changes before={of.asked} after={of.arguments} otherwise="The arguments are the same." />
      </div>
    )}
    <p className="quiet">
      <Exact>{of.name ?? ""}</Exact>, asked by <Text>{of.requester}</Text>. <Text>{of.why ?? ""}</Text>
    </p>
  </>
);

function Account({ id, of }: { id: string; of: Result }) {
  const { approvals } = useQueue().decisions;
  const isRefused = isRefusal(of);
  const isTooLate = of instanceof Refused && [409, 410].includes(of.status);
  const theirs = useRead(["decided by another", id], (api) => api.GET("/v1/approvals/{id}", byId(id)), {
    enabled: isTooLate,
    isMoving: (it) => ["approved", "sending"].includes(it.outcome?.status ?? ""),
  });
  const approval = isTooLate ? theirs.data : approvals[id];
  if (of === "sending") return <p className="notice busy">Sending…</p>;
  if (of !== "recorded" && !isTooLate)
    return (
      <p className="notice bad">
        {isRefused ? "Not recorded." : "It may not have arrived."} <Text>{inPlainWords(of)}</Text>
      </p>
    );
  const first = approval?.decisions.at(-1)?.by;
  return (
    <p className={`notice ${isTooLate ? "warn" : isSetback(approval) ? "bad" : "plain"}`}>
      {isTooLate ? <Text>{`Not recorded${first ? `: ${first} decided it first` : ""}.`}</Text> : "Recorded."}{" "}
      {approval && <OutcomeBadge of={approval} />}
      {approval?.outcome?.reason && <Text>{` ${approval.outcome.reason}`}</Text>}
    </p>
  );
}
