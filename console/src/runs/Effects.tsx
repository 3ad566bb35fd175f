import type { Schemas } from "@counterfoil/client";
import { Link } from "wouter";
import { EffectLink, Status } from "../ui/parts";
import { Brief, Exact, Text } from "../ui/text";

/** An effect in a list: its name and status, and what it was for. */
export const EffectLine = ({ of }: { of: Schemas["Effect"] }) => (
  <>
    <span className="line">
      <Link to={`/ledger/${of.id}`}>
        <Exact>{of.name}</Exact>
      </Link>
      <Status of={of.status} />
    </span>
    {of.summary && <Text>{of.summary}</Text>}
    <Brief of={of.arguments} />
  </>
);

const SHOWN = 50;

export function Effects({ of }: { of: Schemas["Effect"][] }) {
  if (!of.length) return;
  const names = new Map(of.map((it) => [it.id, it.name]));
  return (
    <section className="card stack" aria-labelledby="effects">
      <h2 id="effects">Effects</h2>
      <ol className="effects">
        {of.slice(-SHOWN).map((it) => (
          <li key={it.id}>
            <EffectLine of={it} />
            {it.undone_by && (
              <span className="quiet">
                Undone by <Exact>{names.get(it.undone_by) ?? ""}</Exact> <EffectLink id={it.undone_by} />
              </span>
            )}
            {it.undoes && (
              <span className="quiet">
                Undoes <Exact>{names.get(it.undoes) ?? ""}</Exact> <EffectLink id={it.undoes} />
              </span>
            )}
          </li>
        ))}
      </ol>
      {of.length > SHOWN && <p className="quiet">The ledger has {of.length - SHOWN} earlier ones.</p>}
    </section>
  );
}
