import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { Events, useEvents } from "../runs/Timeline";
import { Undo, stands } from "../runs/Undo";
import { Deadline } from "../runs/Waits";
import { byId, hasRole, useMove, useRead, useSession } from "../session";
import { Copyable, EffectLink, Facts, JsonField, RunLink, Status, When, jsonIn, submitting } from "../ui/parts";
import { Failure, Loaded } from "../ui/states";
import { Exact, Text, Value } from "../ui/text";
import { Arguments } from "./AlreadySent";
import { Cheque, Summary } from "./Cheque";
import { Edited } from "./Edit";
import { DismissStuck, WhyStuck } from "./StuckUndo";

type Effect = Schemas["Effect"];
type Outcome = Schemas["Resolution"]["outcome"];

const OUTCOMES: Record<Outcome, [string, string]> = {
  applied: ["It happened", "The run goes on with the result that you give."],
  never_applied: ["It did not happen: send it again", "Only if the first request can no longer arrive."],
  declined: ["It did not happen: do not send it", "The agent is told your reason."],
};

export function EffectCard({ id }: { id: string }) {
  const query = useRead(["effect", id], (api) => api.GET("/v1/effects/{id}", byId(id)), {
    isMoving: (it) => it.status === "started",
  });
  const { thread, status } = query.data ?? {};
  const kind = status === "accepted" ? "accepted_effect" : "stuck_undo";
  const waits = useRead(
    ["waits", thread, kind],
    (api) => api.GET("/v1/waits", { params: { query: { thread, kind, limit: 1000 } } }),
    { enabled: !!thread },
  );
  const wait = waits.data?.items.find((it) => it.id === id);
  const stuck = kind === "stuck_undo" ? wait : undefined;
  return (
    <Loaded query={query}>
      {(it) => (
        <Cheque
          label={`Effect ${it.name}`}
          stub={{
            Proposed: <When at={it.created_at} />,
            Attempts: String(it.attempts),
            "Approved by": it.approved_by.length > 0 && <Text>{it.approved_by.join(", ")}</Text>,
            Key: it.key !== null && <Exact>{it.key}</Exact>,
            Amount: it.amount !== null && <Value of={it.amount} />,
            Undoes: it.undoes && <EffectLink id={it.undoes} />,
            Run: <RunLink id={it.run_id} />,
            Policy: <span className="id">{it.policy_hash.slice(0, 12)}</span>,
          }}
        >
          <header className="line">
            <h2>
              <Exact>{it.name}</Exact>
            </h2>
            <span role="status">
              <Status of={it.status} />
            </span>
          </header>
          <Summary of={it.summary} />
          {stuck && <WhyStuck of={stuck} />}
          {it.undone_by && <UndoneBy id={it.undone_by} />}
          {it.status === "accepted" && (
            <p className="notice busy">
              The service has the request, and will say how it went. {wait && <Deadline of={wait} />}
            </p>
          )}
          {it.status === "unknown" && it.attempts === 1 && (
            <p>
              It was {it.reference ? "accepted" : "sent"}, and no answer says whether it happened. Check with the
              service.
            </p>
          )}
          {it.status === "unknown" && it.attempts > 1 && (
            <p className="notice warn">
              It was sent again. Attempt {it.attempts} got no answer either, and may have happened. Check with the
              service again.
            </p>
          )}
          <Arguments of={it.arguments} />
          <Edited of={it} />
          <Facts
            of={{
              "Key to search for at the service": it.idempotency_key && <Copyable>{it.idempotency_key}</Copyable>,
              "The service's reference": it.reference && <Copyable>{it.reference}</Copyable>,
              Result: ["committed", "undone"].includes(it.status) && <Value of={it.result} />,
              Error: it.error && it.status !== "unknown" && <Text>{it.error.message}</Text>,
            }}
          />
          <Settle effect={it} />
          <div className="buttons">
            <Undo kind="effects" id={id} isOffered={stands(it)} />
          </div>
          <DismissStuck id={id} isStuck={!!stuck} />
          <History effect={it} />
        </Cheque>
      )}
    </Loaded>
  );
}

function UndoneBy({ id }: { id: string }) {
  const undo = useRead(["effect", id], (api) => api.GET("/v1/effects/{id}", byId(id))).data;
  return (
    <p className="notice">
      It was undone by {undo && <Exact>{undo.name}</Exact>} <EffectLink id={id} />
      {undo && (
        <>
          , in run <RunLink id={undo.run_id} />, <When at={undo.updated_at} />
        </>
      )}
      .
    </p>
  );
}

function History({ effect }: { effect: Effect }) {
  const events = useEvents(effect.thread, effect.run_id);
  const { me } = useSession();
  const [wantsPolicy, setWantsPolicy] = useState(false);
  const policy = useRead(
    ["policy", effect.policy_hash],
    (api) => api.GET("/v1/policies/{hash}", { params: { path: { hash: effect.policy_hash } } }),
    { enabled: wantsPolicy },
  );
  return (
    <section className="stack led">
      <h3>What is known</h3>
      <Loaded query={events}>
        {(all) => {
          const approvals = all.filter((it) => it.data.effect === effect.id).map((it) => it.data.approval);
          const isOurs = ({ data }: Schemas["Event"]) =>
            data.effect === effect.id || (data.approval && approvals.includes(data.approval));
          return <Events of={all.filter(isOurs)} />;
        }}
      </Loaded>
      {hasRole(me, "operator") && (
        <details onToggle={() => setWantsPolicy(true)}>
          <summary>The policy that it was decided under</summary>
          {wantsPolicy && <Loaded query={policy}>{(it) => <Value of={jsonIn(it.text)} />}</Loaded>}
        </details>
      )}
    </section>
  );
}

function Settle({ effect }: { effect: Effect }) {
  const { me } = useSession();
  // A choice is about the attempt that was on show. After a resend it has to be made again.
  const [choice, setChoice] = useState<{ attempt: number; outcome: Outcome }>();
  const outcome = choice?.attempt === effect.attempts ? choice.outcome : undefined;
  const settle = useMove((api, form: FormData) =>
    api.POST("/v1/effects/{id}/resolve", {
      ...byId(effect.id),
      body: { ...choice!, result: jsonIn(form.get("result")), reason: String(form.get("reason")) },
    }),
  );
  if (effect.status !== "unknown") return <Failure error={settle.error} />;
  if (!hasRole(me, "operator")) return <p className="notice">Someone with the role operator has to settle this.</p>;
  return (
    <form className="stack" onSubmit={submitting(settle.mutate)}>
      <fieldset>
        <legend>What did you find{effect.attempts > 1 && ` about attempt ${effect.attempts}`}?</legend>
        {Object.entries(OUTCOMES).map(([value, [title, hint]]) => (
          <label key={value} className="choice">
            <input
              type="radio"
              name="outcome"
              required
              checked={outcome === value}
              onChange={() => setChoice({ attempt: effect.attempts, outcome: value as Outcome })}
            />
            <span>
              {title} <small>{hint}</small>
            </span>
          </label>
        ))}
      </fieldset>
      {outcome === "applied" && <JsonField label='Its result, as JSON, such as "sent"' name="result" />}
      <label>
        How do you know?
        <textarea name="reason" rows={1} required maxLength={2000} />
      </label>
      <Failure error={settle.error} />
      <div className="buttons">
        <button className="primary" disabled={settle.isPending}>
          Settle
        </button>
      </div>
    </form>
  );
}
