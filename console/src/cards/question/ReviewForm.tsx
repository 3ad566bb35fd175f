import { useId, type ReactNode } from "react";
import { Changes } from "../../ui/Changes";
import { useDraft } from "../../ui/drafts";
import { hasUnread } from "../../ui/form/shape";
import { submitting } from "../../ui/parts";
import { SchemaForm } from "../../ui/SchemaForm";
import { Exact, Text, Value, isRecord } from "../../ui/text";
import type { Answering } from "./AnswerForm";
import { choiceIn, type Choice, type Part, type Review } from "./reviews";

/** By each part's position: the type of its choice, and what was typed under "position type". */
type Draft = { picked: Record<number, string | undefined>; typed: Record<string, unknown> };

/** One call has a button for each decision. Several have a choice each, and are sent together. */
export function ReviewForm({ of, review, give, isBusy }: Answering & { review: Review }) {
  const [{ picked, typed }, change] = useDraft<Draft>(`review ${of.id}`, { picked: {}, typed: {} });
  const group = useId();
  const { parts } = review;
  const chosen = parts.map((part, at) => part.choices.find((it) => it.type === picked[at]));
  const approvals = parts.map((part) => part.choices.find((it) => it.action === "approve" && !it.field));

  const typedFor = (at: number, { type, field }: Choice) =>
    `${at} ${type}` in typed ? typed[`${at} ${type}`] : field?.initial;
  const pick = (at: number, choice?: Choice) => change({ picked: { ...picked, [at]: choice?.type } });
  const send = (choices: (Choice | undefined)[]) =>
    give(review.write(choices.map((it, at) => it!.write(typedFor(at, it!)))));

  function fieldOf(at: number, choice?: Choice) {
    if (!choice?.field) return;
    const { initial, ...field } = choice.field;
    const value = typedFor(at, choice);
    const onChange = (it: unknown) => change({ typed: { ...typed, [`${at} ${choice.type}`]: it } });
    return (
      <>
        <SchemaForm key={choice.type} {...field} value={value} onChange={onChange} autoFocus={parts.length === 1} />
        {choice.action === "edit" && !hasUnread(value) && (
          <Changes before={initial} after={value} otherwise="Nothing is changed yet." />
        )}
      </>
    );
  }

  const [only] = chosen;
  return (
    <form className="stack" onSubmit={submitting(() => chosen.every(Boolean) && send(chosen))}>
      {parts.map((part, at) => (
        <Call key={at} part={part} review={review}>
          {parts.length > 1 && (
            <div className="options" role="radiogroup" aria-label={`Decision ${at + 1}, on ${part.name}`}>
              {part.choices.map((it) => (
                <label key={it.type} className="choice">
                  <input
                    type="radio"
                    name={group + at}
                    required
                    checked={it === chosen[at]}
                    onChange={() => pick(at, it)}
                  />
                  {it.label}
                </label>
              ))}
            </div>
          )}
          {fieldOf(at, chosen[at])}
        </Call>
      ))}
      {parts.length > 1 ? (
        <div className="buttons decision">
          <button className="primary" disabled={isBusy}>
            Send the decisions
          </button>
          {approvals.every(Boolean) && !chosen.some(Boolean) && (
            <button type="button" data-action="approve" disabled={isBusy} onClick={() => send(approvals)}>
              Approve all {parts.length}
            </button>
          )}
        </div>
      ) : only ? (
        <div key="chosen" className="buttons decision">
          <button className={only.action === "reject" ? "danger" : "primary"} disabled={isBusy}>
            {only.confirm}
          </button>
          <button type="button" onClick={() => pick(0)}>
            Back
          </button>
        </div>
      ) : (
        <div key="choices" className="buttons decision">
          {parts[0].choices.map((it) => (
            <button
              key={it.type}
              type="button"
              className={{ approve: "primary", reject: "danger" }[it.action as string]}
              data-action={it.action}
              disabled={isBusy}
              onClick={() => (it.field ? pick(0, it) : send([it]))}
            >
              {it.label}
            </button>
          ))}
        </div>
      )}
    </form>
  );
}

function Call({ part, review, children }: { part: Part; review: Review; children?: ReactNode }) {
  const isOneOfSeveral = review.parts.length > 1;
  return (
    <div className={isOneOfSeveral ? "stack call several" : "stack call"}>
      {isOneOfSeveral && part.text && (
        <p>
          <Text>{part.text}</Text>
        </p>
      )}
      <div className="arguments">
        <h3>
          <Exact>{part.name}</Exact>
        </h3>
        {part.args !== undefined && <Value of={part.args} />}
      </div>
      {children}
    </div>
  );
}

/** The calls of a review that cannot be answered here, each with its decision if it has had one. */
export function Reviewed({ review, answer }: { review: Review; answer: unknown }) {
  const decisions = review.read(answer);
  return review.parts.map((part, at) => {
    const decision = decisions[at];
    const choice = choiceIn(part, decision);
    const said = isRecord(decision) ? choice?.read?.(decision) : undefined;
    return (
      <Call key={at} part={part} review={review}>
        {choice ? (
          <div className="verdict">
            <strong>{choice.past}</strong>
            {choice.action === "edit" ? (
              <Changes before={part.args} after={said} otherwise="Nothing was changed." />
            ) : typeof said === "string" ? (
              <Text>{said}</Text>
            ) : (
              said != null && <Value of={said} />
            )}
          </div>
        ) : (
          decision != null && <Value of={decision} />
        )}
      </Call>
    );
  });
}
