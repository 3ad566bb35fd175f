import type { Schemas } from "@counterfoil/client";
import { Comparison } from "../ui/Comparison";
import { EffectLink, Status } from "../ui/parts";
import { Brief, Value } from "../ui/text";

type Approval = Schemas["Approval"];
export type Sent = { id: string; status: string; arguments: Record<string, unknown> | null };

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
      {all.length > 1 && (
        <fieldset className="candidates">
          <legend>Compare it with one that was sent (most alike first)</legend>
          <div>
            {all.map((it) => (
              <label key={it.id} className="choice">
                <input type="radio" name={`sent-${of.id}`} checked={it === shown} onChange={() => onShow(it.id)} />
                <span className="id">{it.id.slice(0, 8)}</span>
                {isItself(of, it) ? "One that the ledger never saw" : it.arguments && <Brief of={it.arguments} />}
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
          It may repeat effect <EffectLink id={shown.id} /> <Status of={shown.status} />
          {!shown.arguments && " Its arguments are not shown to you."}
        </p>
      )}
    </>
  );
}
