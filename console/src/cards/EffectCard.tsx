import type { Schemas } from "@counterfoil/client";
import { useQuery } from "@tanstack/react-query";
import { useState } from "react";
import { Events, useEvents } from "../runs/Timeline";
import { Undo, stands } from "../runs/Undo";
import { byId, hasRole, useRead, useSession } from "../session";
import { Copyable, Facts, When, jsonIn } from "../ui/parts";
import { Failure, Loaded } from "../ui/states";
import { Exact, Text, Value } from "../ui/text";
import { Arguments } from "./AlreadySent";
import { Cheque, Heading, useShown, type CardProps } from "./Cheque";
import { Edited } from "./Edit";
import { EffectOutcome, type Known } from "./EffectOutcome";
import { isDenial } from "../ui/refusals";
import { Settle } from "./Settle";
import { Settlements } from "./Signatures";
import { StuckUndo, WhyStuck } from "./StuckUndo";
import { LinkIfOpen, Records } from "./links";

/** The two are shown together, so that the card never offers what goes with an earlier status. */
function useEffectRecord(id: string) {
  const { api } = useSession();
  return useQuery({
    queryKey: ["effect and background", id],
    async queryFn(): Promise<Known> {
      const effect = await api.data(api.GET("/v1/effects/{id}", byId(id)));
      return { effect, background: await api.data(api.GET("/v1/effects/{id}/background", byId(id))) };
    },
    refetchInterval: ({ state: { data } }) =>
      !!data && (data.effect.status === "started" || data.background.is_to_be_resent ? 1000 : 4000),
  });
}

export function EffectCard({ id, ...props }: CardProps) {
  return <Loaded query={useEffectRecord(id)}>{(known) => <Card {...known} {...props} />}</Loaded>;
}

function Card({ effect, background, onDecided }: Known & Omit<CardProps, "id">) {
  const [decisions, setDecisions] = useState(0);
  const outcome = useShown<HTMLDivElement>(decisions);
  const decided = () => (setDecisions(decisions + 1), onDecided?.());
  const { me } = useSession();
  const stuck = background.stuck_undo;
  return (
    <Cheque
      label={`Effect ${effect.name}`}
      stub={{
        Proposed: <When at={effect.created_at} />,
        Attempts: String(effect.attempts),
        "Approved by": effect.approved_by.length > 0 && <Text>{approversOf(effect)}</Text>,
        Key: effect.key !== null && <Exact>{effect.key}</Exact>,
        Amount: effect.amount !== null && <Value of={effect.amount} />,
        Undoes: effect.undoes && (
          <LinkIfOpen kind="effects" id={effect.undoes}>
            An earlier action
          </LinkIfOpen>
        ),
        Policy: <span className="id">{effect.policy_hash.slice(0, 12)}</span>,
        Open: <Records run={effect.run_id} />,
      }}
    >
      <Heading kind={stuck ? "Stuck undo" : "Action"} name={effect.name} summary={effect.summary} />
      <div role="status" ref={outcome}>
        {stuck ? <WhyStuck of={stuck} /> : <EffectOutcome {...{ effect, background }} />}
      </div>
      <Arguments of={effect.arguments} />
      <Edited of={effect} />
      <Facts
        of={{
          "Key to search for at the service": effect.idempotency_key && <Copyable>{effect.idempotency_key}</Copyable>,
          "The service's reference": effect.reference && <Copyable>{effect.reference}</Copyable>,
          Result: stuck && effect.result !== null && <Value of={effect.result} />,
        }}
      />
      <Settlements of={background.settlements} />
      <Settle {...{ effect, background }} onDecided={decided} />
      <StuckUndo id={effect.id} isStuck={!!stuck} onDecided={decided}>
        <Undo
          kind="effects"
          id={effect.id}
          label={stuck ? "Try the undo again…" : undefined}
          isOffered={background.may_undo && !me.read_only && stands(effect)}
        />
      </StuckUndo>
      {!me.read_only && <History effect={effect} />}
    </Cheque>
  );
}

const approversOf = ({ approved_by, approved_via }: Schemas["Effect"]) =>
  approved_by.map((by) => (Object.hasOwn(approved_via, by) ? `${by}, through ${approved_via[by]}` : by)).join("; ");

/** The thread's events, which an approver may not read. */
function History({ effect }: { effect: Schemas["Effect"] }) {
  const events = useEvents(effect.thread, effect.run_id);
  const { me } = useSession();
  const [wantsPolicy, setWantsPolicy] = useState(false);
  const policy = useRead(
    ["policy", effect.policy_hash],
    (api) => api.GET("/v1/policies/{hash}", { params: { path: { hash: effect.policy_hash } } }),
    { enabled: wantsPolicy },
  );
  if (!events.data) return !isDenial(events.error) && <Failure error={events.error} retry={events.refetch} />;
  const approvals = events.data.filter((it) => it.data.effect === effect.id).map((it) => it.data.approval);
  const isOurs = ({ data }: Schemas["Event"]) =>
    data.effect === effect.id || (data.approval && approvals.includes(data.approval));
  return (
    <section className="stack led">
      <h3>What is known</h3>
      <Events of={events.data.filter(isOurs)} />
      {hasRole(me, "operator") && (
        <details onToggle={() => setWantsPolicy(true)}>
          <summary>The policy that it was decided under</summary>
          {wantsPolicy && <Loaded query={policy}>{(it) => <Value of={jsonIn(it.text)} />}</Loaded>}
        </details>
      )}
    </section>
  );
}
