import type { Schemas } from "@counterfoil/client";
import { Link } from "wouter";
import { BADGES } from "../ledger/badges";
import { EffectLink, RunLink, Status } from "../ui/parts";
import { Brief, Exact, Text } from "../ui/text";

type Effect = Schemas["Effect"];

/** Another user's effect, which only answered a call, has no thread here, and a removed one has no run. */
const canOpen = (it: Effect) => !!it.thread && !!it.run_id;

/** An effect in a list: its name and status, and what it was for. */
export const EffectLine = ({ of, inWords }: { of: Effect; inWords?: boolean }) => (
  <>
    <span className="line">
      {canOpen(of) ? (
        <Link to={`/ledger/${of.id}`}>
          <Exact>{of.name}</Exact>
        </Link>
      ) : (
        <Exact>{of.name}</Exact>
      )}
      {inWords ? (
        <span className={`status ${BADGES[of.status].tone}`}>{BADGES[of.status].badge}</span>
      ) : (
        <Status of={of.status} />
      )}
    </span>
    {of.summary && <Text>{of.summary}</Text>}
    <Brief of={of.arguments} />
  </>
);

interface Props {
  run: string;
  of: Effect[];
  inherited?: Effect[];
  shown?: number;
  /** For those who are not engineers. */
  inWords?: boolean;
}

/** A run's own effects, and apart from them those that other runs sent. */
export function Effects({ run, of, inherited = [], shown = 50, inWords }: Props) {
  const names = new Map([...inherited, ...of].map((it) => [it.id, it.name]));
  const given = of.filter((it) => it.run_id !== run);
  const groups: [string, Effect[], string?][] = [
    ["Effects", of.filter((it) => it.run_id === run)],
    ["Answered from the ledger", given, "It asked for these and sent nothing: they are another run's."],
    ["Inherited", inherited.filter((it) => !given.some(({ id }) => id === it.id)), "These were sent before it began."],
  ];
  return groups.map(
    ([title, effects, remark]) =>
      effects.length > 0 && (
        <section key={title} className="card stack" aria-label={title}>
          <div>
            <h2>{title}</h2>
            {remark && <p className="quiet remark">{remark}</p>}
          </div>
          <ol className="effects">
            {effects.slice(-shown).map((it) => (
              <li key={it.id}>
                <EffectLine of={it} inWords={inWords} />
                {remark && (
                  <span className="quiet">
                    From{" "}
                    {canOpen(it) ? (
                      <>
                        run <RunLink id={it.run_id} />
                      </>
                    ) : it.run_id ? (
                      "another user's run"
                    ) : (
                      "a run that is no longer kept"
                    )}
                  </span>
                )}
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
          {effects.length > shown && <p className="quiet">The ledger has {effects.length - shown} earlier ones.</p>}
        </section>
      ),
  );
}
