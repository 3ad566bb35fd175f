import type { Schemas } from "@counterfoil/client";
import { useId, type ReactNode } from "react";
import { byId, hasRole, useMove, useSession } from "../session";
import { submitting } from "../ui/parts";
import { Verdict } from "./Outcome";
import { Refusal } from "./Refusal";
import { LinkIfOpen } from "./links";

export const WhyStuck = ({ of }: { of: Schemas["StuckUndo"] }) => (
  <Verdict tone="bad" title="It should have been undone, and still stands" reason={of.why}>
    <p>
      <LinkIfOpen kind="runs" id={of.run_id}>
        The last try
      </LinkIfOpen>{" "}
      did not undo it.
    </p>
  </Verdict>
);

/** An effect's buttons: `children`, which undoes it, and for a stuck undo the one that dismisses it. */
export function StuckUndo(props: { id: string; isStuck: boolean; onDecided: () => void; children: ReactNode }) {
  const { me } = useSession();
  const form = useId();
  const dismiss = useMove((api, given: FormData) =>
    api.POST("/v1/effects/{id}/dismiss", { ...byId(props.id), body: { reason: String(given.get("reason")) } }),
  );
  const mayDismiss = props.isStuck && hasRole(me, "operator");
  return (
    <>
      {props.isStuck && !mayDismiss && <p className="quiet">If it cannot be undone, an operator can dismiss it.</p>}
      {mayDismiss && (
        <form id={form} onSubmit={submitting((given) => dismiss.mutate(given, { onSuccess: props.onDecided }))}>
          <label>
            To let it stand, say why and dismiss it
            <textarea name="reason" rows={1} required maxLength={2000} />
          </label>
        </form>
      )}
      <Refusal error={dismiss.error} words={{ not_stuck: "It had been dismissed or undone by then." }} />
      {/* Outside the form, since the undo's dialog has a form of its own. */}
      <div className={props.isStuck ? "buttons decision" : "buttons"}>
        {props.children}
        {mayDismiss && (
          <button form={form} disabled={dismiss.isPending}>
            Dismiss
          </button>
        )}
      </div>
    </>
  );
}
