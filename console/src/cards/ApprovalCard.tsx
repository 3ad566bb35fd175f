import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { Link } from "wouter";
import { useQueue } from "../inbox/queue";
import { byId, useRead, useSession } from "../session";
import { Changes } from "../ui/Changes";
import { When, duration, useNow } from "../ui/parts";
import { Loaded } from "../ui/states";
import { Text, isSame } from "../ui/text";
import { AlreadySent, Arguments, sentBefore } from "./AlreadySent";
import { Cheque, Heading, useShown, type CardProps } from "./Cheque";
import { Decision } from "./Decision";
import { Edited } from "./Edit";
import { LedToIt } from "./LedToIt";
import { Outcome } from "./Outcome";
import { Signatures } from "./Signatures";
import { LinkIfOpen, Records } from "./links";
import { useApproval } from "./useApproval";

type Approval = Schemas["Approval"];

export function ApprovalCard({ id, ...props }: CardProps) {
  return (
    <Loaded query={useApproval(id)}>{({ approval, next }) => <Card of={approval} next={next} {...props} />}</Loaded>
  );
}

function Card({ of, next, isInline, onHold, onDecided }: { of: Approval; next?: Approval } & Omit<CardProps, "id">) {
  const { me } = useSession();
  // It has part of the conversation, which is not for an auditor.
  const background = useRead(["background", of.id], (api) => api.GET("/v1/approvals/{id}/background", byId(of.id)), {
    enabled: !me.read_only,
  });
  const earlier = useRead(["replaced", of.id], (api) => api.GET("/v1/approvals/{id}", byId(of.replaces!)), {
    enabled: me.read_only && !!of.replaces,
  });
  const replaced = background.data?.replaced ?? earlier.data;
  const [chosen, setChosen] = useState<string>();
  const [decisions, setDecisions] = useState(0);
  const outcome = useShown<HTMLDivElement>(decisions);
  const sent = sentBefore(of);
  const shown = sent.find((it) => it.id === (of.same_as ?? chosen)) ?? sent.at(0);
  const isPending = of.status === "pending";
  const kind = of.doubtful ? "Doubtful call" : "Approval";
  return (
    <Cheque
      label={`${kind} of ${of.effect}`}
      stub={{
        Asked: <When at={of.created_at} />,
        "Time left": isPending && <TimeLeft until={of.expires_at} />,
        Needs: <Text>{needs(of)}</Text>,
        Policy: <span className="id">{of.policy_hash.slice(0, 12)}</span>,
        Open: <Records run={of.run_id} effect={of.effect_id} />,
      }}
    >
      {of.effect_id ? (
        <Heading kind={kind} name={of.effect} summary={of.summary} by={of.requester} />
      ) : (
        <Heading kind="Budget" summary={ofBudget(of.arguments)} by={of.requester} />
      )}
      <div role="status" ref={outcome}>
        <Outcome of={of}>
          <WhatCameNext of={of} next={next} />
        </Outcome>
      </div>
      {isPending && of.doubtful ? (
        <p className="notice warn">
          <strong>This may have been done already.</strong> Sending it could do it twice. <Text>{of.why}</Text>
        </p>
      ) : (
        <p className="quiet">
          {!isPending && "Why it was asked: "}
          <Text>{of.why}</Text>
        </p>
      )}
      {shown ? <AlreadySent of={of} shown={shown} onShow={setChosen} /> : <Arguments of={of.arguments} />}
      <Edited of={of} />
      {replaced && !isSame(replaced.arguments, of.asked) && (
        <section className="notice warn stack">
          <span>This replaces an earlier request, whose approvals do not count for it.</span>
          <Changes before={replaced.arguments} after={of.arguments} otherwise="The arguments are the same." />
        </section>
      )}
      <Signatures of={of} replaced={replaced} />
      <Decision
        of={of}
        shown={shown}
        background={background}
        onHold={onHold}
        onDecided={() => (setDecisions(decisions + 1), onDecided?.())}
      />
      {!isInline && !me.read_only && (
        <section className="stack led">
          <h3>What led to it</h3>
          <Loaded query={background}>{(found) => <LedToIt of={found} />}</Loaded>
        </section>
      )}
    </Cheque>
  );
}

function WhatCameNext({ of, next }: { of: Approval; next?: Approval }) {
  const { addressOf } = useQueue();
  if (of.same_as)
    return (
      <p>
        It has the outcome of{" "}
        <LinkIfOpen kind="effects" id={of.same_as}>
          the earlier one
        </LinkIfOpen>
        .
      </p>
    );
  if (!of.outcome?.replaced_by) return;
  if (!next) return <p>The new request is for others to decide.</p>;
  return (
    <>
      <p>
        <Link to={addressOf(`approval/${next.id}`)}>A new request</Link> waits for a decision.
      </p>
      <Changes before={of.arguments} after={next.arguments} otherwise="The arguments are the same." />
    </>
  );
}

function ofBudget({ budget, limit, new_limit }: Approval["arguments"]) {
  const name = String(budget).replace("tenant_", "daily ").replaceAll("_", " ");
  return `Raise the limit on ${name} from ${limit} to ${new_limit}`;
}

function needs({ roles, approvers, self_approval, doubtful }: Approval) {
  const withoutRole = self_approval && !doubtful ? "the requester or an operator" : "an operator";
  const who = roles.length ? roles.join(" and ") + (doubtful ? ", or an operator" : "") : withoutRole;
  return approvers > 1 ? `${approvers} people: ${who}` : who;
}

function TimeLeft({ until }: { until: string }) {
  const left = Date.parse(until) - useNow();
  return <time dateTime={until}>{left >= 1000 ? duration(left) : "None"}</time>;
}
