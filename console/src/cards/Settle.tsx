// An operator's word on an effect whose service has not said how it went.
import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { byId, hasRole, useMove, useSession } from "../session";
import { SchemaForm } from "../ui/SchemaForm";
import { useDraft } from "../ui/drafts";
import { submitting } from "../ui/parts";
import type { Known } from "./EffectOutcome";
import { Refusal, codeOf } from "./Refusal";

type Finding = Schemas["Resolution"]["outcome"];

const FINDINGS: Record<Finding, [string, string]> = {
  applied: ["It happened", "The run goes on with the result that you give."],
  never_applied: ["It did not happen: send it again", "Only if the first request can no longer take effect."],
  declined: ["It did not happen: do not send it", "The agent is told your reason."],
};

const UNTOUCHED: { reason: string; result?: unknown } = { reason: "", result: undefined };

const WHY_REFUSED = {
  not_unknown: "It had been settled by then, or was being sent again.",
  already_decided: "Someone had already asked for it to be sent again.",
};

export function Settle({ effect, background, onDecided }: Known & { onDecided: () => void }) {
  const { me } = useSession();
  // A choice is about the attempt that was on show. After a resend it has to be made again.
  const [choice, setChoice] = useState<{ attempt: number; outcome: Finding }>();
  const [{ reason, result }, write] = useDraft(`settling ${effect.id}`, UNTOUCHED);
  const [isWanted, setWanted] = useState(false);
  const outcome = choice?.attempt === effect.attempts ? choice.outcome : undefined;
  const settle = useMove((api) =>
    api.POST("/v1/effects/{id}/resolve", {
      ...byId(effect.id),
      body: { ...choice!, result: outcome === "applied" ? result : null, reason },
    }),
  );
  const refusal = <Refusal error={settle.error} words={WHY_REFUSED} />;
  const isAccepted = effect.status === "accepted";
  if ((effect.status !== "unknown" && !isAccepted) || background.is_to_be_resent) return refusal;
  if (!hasRole(me, "operator"))
    return !isAccepted && <p className="notice">An operator has to check with the service, and settle this.</p>;
  if (isAccepted && !isWanted)
    return (
      <div className="buttons">
        <button onClick={() => setWanted(true)}>Say how it went…</button>
      </div>
    );

  const schema = background.result_schema;
  const asksForResult = outcome === "applied" && schema?.type !== "null";
  const isAboutResult = asksForResult && codeOf(settle.error) === "invalid_input";
  const isSent = settle.isSuccess && choice === undefined;
  return (
    <form
      className="stack"
      onSubmit={submitting(() =>
        settle.mutate(undefined, { onSuccess: () => (setChoice(undefined), write(UNTOUCHED), onDecided()) }),
      )}
    >
      <fieldset>
        <legend>
          Check with the service. What did you find{effect.attempts > 1 && ` about attempt ${effect.attempts}`}?
        </legend>
        {Object.entries(FINDINGS).map(([value, [title, hint]]) => (
          <label key={value} className="choice">
            <input
              type="radio"
              name="outcome"
              required
              checked={outcome === value}
              onChange={() => setChoice({ attempt: effect.attempts, outcome: value as Finding })}
            />
            <span>
              {title} <small>{hint}</small>
            </span>
          </label>
        ))}
      </fieldset>
      {asksForResult && (
        <SchemaForm
          label="Its result"
          schema={schema}
          isOptional={!schema || !Object.keys(schema).length}
          value={result}
          onChange={(it) => write({ result: it })}
        />
      )}
      {isAboutResult && refusal}
      <label>
        How do you know?
        <textarea
          rows={1}
          required
          maxLength={2000}
          value={reason}
          onChange={(it) => write({ reason: it.target.value })}
        />
      </label>
      {!isAboutResult && refusal}
      <div className="buttons decision">
        <button className="primary" disabled={settle.isPending || isSent}>
          Settle
        </button>
      </div>
    </form>
  );
}
