import type { Schemas } from "@counterfoil/client";
import { useEvents } from "../runs/Timeline";
import { byId, hasRole, useMove, useSession } from "../session";
import { RunLink, submitting } from "../ui/parts";
import { Failure } from "../ui/states";
import { Text } from "../ui/text";

export function WhyStuck({ of }: { of: Schemas["Wait"] }) {
  const events = useEvents(of.thread, of.run_id).data;
  const why = events?.findLast((it) => it.kind === "undo.stuck" && it.data.effect === of.id)?.data.message;
  return (
    <p className="notice bad">
      <strong>It should have been undone, and still stands.</strong> Run <RunLink id={of.run_id} /> tried.{" "}
      {typeof why === "string" && <Text>{why}</Text>}
    </p>
  );
}

export function DismissStuck({ id, isStuck }: { id: string; isStuck: boolean }) {
  const { me } = useSession();
  const dismiss = useMove((api, form: FormData) =>
    api.POST("/v1/effects/{id}/dismiss", { ...byId(id), body: { reason: String(form.get("reason")) } }),
  );
  if (!isStuck) return <Failure error={dismiss.error} />;
  if (!hasRole(me, "operator")) return <p className="quiet">If it cannot be undone, an operator can dismiss it.</p>;
  return (
    <form className="stack" onSubmit={submitting(dismiss.mutate)}>
      <label>
        Or let it stand, and take it out of the inbox. Why?
        <textarea name="reason" rows={1} required maxLength={2000} />
      </label>
      <Failure error={dismiss.error} />
      <div className="buttons">
        <button disabled={dismiss.isPending}>Dismiss</button>
      </div>
    </form>
  );
}
