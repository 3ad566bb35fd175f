import type { Schemas } from "@counterfoil/client";
import { Fragment, useState } from "react";
import { go } from "../address";
import { byId, useMove, useRead } from "../session";
import { Dialog, Dismiss, RunLink, submitting } from "../ui/parts";
import { inPlainWords } from "../ui/refusals";
import { Loaded } from "../ui/states";
import { Exact, Text, Value } from "../ui/text";
import { EffectLine } from "./Effects";
import { Outdated, isRefusedAs } from "./Outdated";

interface Subject {
  kind: "runs" | "effects";
  id: string;
}

/** An undo of an effect that is still open waits for its outcome. */
export const stands = (it: Schemas["Effect"]) => ["committed", "accepted", "unknown"].includes(it.status) && !it.undoes;

/** An open dialog stays, though what it is about may stop being offered. */
export function Undo({ isOffered, label = "Undo…", ...subject }: Subject & { isOffered: boolean; label?: string }) {
  const [isAsking, setAsking] = useState(false);
  return (
    <>
      {isOffered && (
        <button type="button" onClick={() => setAsking(true)}>
          {label}
        </button>
      )}
      {isAsking && (
        <Dialog title={`Undo this ${subject.kind === "runs" ? "run" : "effect"}?`} onClose={() => setAsking(false)}>
          <Confirmation {...subject} />
        </Dialog>
      )}
    </>
  );
}

/** The plan is read once and never changes by itself. The server does exactly that plan, or nothing. */
export const usePlan = (kind: Subject["kind"], id: string) =>
  useRead(["undo plan", id], (api) => api.GET(`/v1/${kind}/{id}/undo`, byId(id)), { staleTime: "static", gcTime: 0 });

function Confirmation({ kind, id }: Subject) {
  const path = `/v1/${kind}/{id}/undo` as const;
  const plan = usePlan(kind, id);
  const undo = useMove((api, form: FormData) =>
    api.POST(path, { ...byId(id), body: { plan: plan.data!.id, reason: String(form.get("reason")).trim() || null } }),
  );
  const isPossible = !!plan.data?.steps.length && !plan.data.obstacle;
  const isStale = isRefusedAs(undo.error, "plan_changed");
  return (
    <form
      className="stack"
      onSubmit={submitting((form) => undo.mutate(form, { onSuccess: (it) => go(`/runs/${it.id}`) }))}
    >
      <Loaded query={plan}>{(it) => <Plan of={it} />}</Loaded>
      {isPossible && (
        <label>
          Reason (optional)
          <textarea name="reason" rows={1} maxLength={2000} />
        </label>
      )}
      <Outdated error={undo.error} isStale={isStale} lookAgain={() => plan.refetch().then(undo.reset)}>
        Things have changed since this was shown, so nothing was undone.
      </Outdated>
      <div className="buttons">
        <Dismiss>{isPossible ? "Not now" : "Close"}</Dismiss>
        {isPossible && (
          <button className="danger" disabled={undo.isPending || isStale}>
            Undo {plan.data!.steps.length === 1 ? "it" : `these ${plan.data!.steps.length}`}
          </button>
        )}
      </div>
    </form>
  );
}

/** `except` is a run that is being cancelled, and so is not among those that will fail. */
export function Plan({ of, except }: { of: Schemas["UndoPlan"]; except?: string }) {
  const { steps, without_undo, obstacle } = of;
  const ends = of.ends.filter((it) => it !== except);
  return (
    <>
      {steps.length > 0 && (
        <section className="stack close" aria-labelledby="undone">
          <h3 id="undone">What will be undone{steps.length > 1 && ", in this order"}</h3>
          <ol className="effects">
            {steps.map((it) => (
              <li key={it.effect.id}>
                <EffectLine of={it.effect} />
                <div className="arguments">
                  <span className="quiet">
                    By sending <Exact>{it.undo}</Exact> with
                  </span>
                  <Value of={it.arguments} />
                </div>
                {it.needs_operator && <span className="quiet">Another run was given this as a repeat.</span>}
              </li>
            ))}
          </ol>
        </section>
      )}
      {without_undo.length > 0 && (
        <section className="stack close" aria-labelledby="standing">
          <h3 id="standing">What will still stand, since nothing undoes it</h3>
          <ul className="effects">
            {without_undo.map((it) => (
              <li key={it.id}>
                <EffectLine of={it} />
              </li>
            ))}
          </ul>
        </section>
      )}
      {ends.length > 0 && (
        <p className="notice warn">
          {ends.length === 1 ? "A run that relies" : "Runs that rely"} on this will fail:
          {ends.map((it) => (
            <Fragment key={it}>
              {" "}
              <RunLink id={it} />
            </Fragment>
          ))}
        </p>
      )}
      {(obstacle || !steps.length) && (
        <p className="notice">
          <Text>{obstacle ? inPlainWords(obstacle) : "There is nothing to undo."}</Text>
        </p>
      )}
    </>
  );
}
