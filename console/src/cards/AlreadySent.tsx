import type { Schemas } from "@counterfoil/client";
import { Comparison } from "../ui/Comparison";
import { Brief, Value } from "../ui/text";
import { LinkIfOpen } from "./links";

type Approval = Schemas["Approval"];
export type Sent = { id: string; status: string; arguments: Record<string, unknown> | null };

const FATES: Record<string, string> = {
  started: "is being sent",
  accepted: "is with the service",
  committed: "was done",
  undone: "has been undone",
  unknown: "was sent, and it is not known whether it happened",
};

export const sentBefore = (approval: Approval) => approval.already_sent as Sent[];

/** After a restore or an import, a call's own effect is all that the ledger can name. */
export const isItself = (approval: Approval, sent: Sent) => sent.id === approval.effect_id;

export const Arguments = ({ of }: { of: unknown }) => (
  <section className="arguments" aria-label="The exact arguments">
    <Value of={of} />
  </section>
);

/** A call beside one of the effects that it may repeat, and the choice of which. */
export function AlreadySent({ of, shown, onShow }: { of: Approval; shown: Sent; onShow: (id: string) => void }) {
  const all = sentBefore(of);
  return (
    <>
      {all.length > 1 && of.status === "pending" && (
        <fieldset className="candidates">
          <legend>Compare it with one that was sent (most alike first)</legend>
          <div>
            {all.map((it) => (
              <label key={it.id} className="choice">
                <input type="radio" name={`sent-${of.id}`} checked={it === shown} onChange={() => onShow(it.id)} />
                {isItself(of, it) ? (
                  "One that the ledger never saw"
                ) : it.arguments ? (
                  <Brief of={it.arguments} />
                ) : (
                  "One whose arguments are not shown to you"
                )}
              </label>
            ))}
          </div>
        </fieldset>
      )}
      {shown.arguments && !isItself(of, shown) ? (
        <Comparison call={of.arguments} sent={shown.arguments} />
      ) : (
        <Arguments of={of.arguments} />
      )}
      {isItself(of, shown) ? (
        <p className="quiet">The ledger has no record of it to compare with. Check the service's own records.</p>
      ) : (
        <p className="quiet">
          <LinkIfOpen kind="effects" id={shown.id}>
            The earlier one
          </LinkIfOpen>{" "}
          {FATES[shown.status] ?? "did not happen"}.{!shown.arguments && " Its arguments are not shown to you."}
        </p>
      )}
    </>
  );
}
