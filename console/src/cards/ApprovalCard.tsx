import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { Link } from "wouter";
import { byId, hasRole, useMove, useRead, useSession } from "../session";
import { Changes } from "../ui/Changes";
import { EffectLink, RunLink, Status, When, duration, submitting, toneOf, useNow } from "../ui/parts";
import { Failure, Loaded } from "../ui/states";
import { Exact, Text, isSame } from "../ui/text";
import { AlreadySent, Arguments, isItself, sentBefore, type Sent } from "./AlreadySent";
import { Cheque, Summary } from "./Cheque";
import { EditFields, Edited, Successor, readDrafts, type Drafts } from "./Edit";

type Approval = Schemas["Approval"];

const SPEAKERS: Record<string, string> = { human: "Request", ai: "Agent", tool: "Result" };

interface CardProps {
  id: string;
  isInline?: boolean;
  /** True from when a decision is sent until it is known to be recorded. Till then the card has to stay on show. */
  onHold?: (isHeld: boolean) => void;
}

export function ApprovalCard({ id, isInline, onHold }: CardProps) {
  const query = useRead(["approval", id], (api) => api.GET("/v1/approvals/{id}", byId(id)));
  const background = useRead(["background", id], (api) => api.GET("/v1/approvals/{id}/background", byId(id)));
  const replaced = background.data?.replaced;
  const [chosen, setChosen] = useState<string>();
  const sent = query.data ? sentBefore(query.data) : [];
  const shown: Sent | undefined = sent.find((it) => it.id === (chosen ?? query.data?.same_as)) ?? sent[0];
  return (
    <Loaded query={query}>
      {(it) => (
        <Cheque
          label={`${it.doubtful ? "Doubtful call" : "Approval"} of ${it.effect}`}
          stub={{
            "Asked by": <Text>{it.requester}</Text>,
            Asked: <When at={it.created_at} />,
            "Time left": it.status === "pending" && <TimeLeft until={it.expires_at} />,
            Needs: <Text>{needs(it)}</Text>,
            "Approved by": it.approved_by.length > 0 && <Text>{it.approved_by.join(", ")}</Text>,
            Run: <RunLink id={it.run_id} />,
            Policy: <span className="id">{it.policy_hash.slice(0, 12)}</span>,
          }}
        >
          <header className="line">
            <h2>
              <Exact>{it.effect}</Exact>
            </h2>
            <Status of={it.status} />
          </header>
          <Summary of={it.summary} />
          <p className={it.doubtful ? "notice warn" : undefined}>
            {it.doubtful && <strong>This call may already have been sent. </strong>}
            <Text>{it.why}</Text>
          </p>
          {shown ? <AlreadySent of={it} shown={shown} onShow={setChosen} /> : <Arguments of={it.arguments} />}
          <Edited of={it} />
          {it.replaces && (
            <section className="notice warn stack">
              <span>
                This replaces <Link to={`/inbox/approval/${it.replaces}`}>an earlier request</Link>, which is void.
              </span>
              {replaced && !isSame(replaced.arguments, it.asked) && (
                <Changes before={replaced.arguments} after={it.arguments} otherwise="The arguments are the same." />
              )}
            </section>
          )}
          <Decision of={it} shown={shown} onHold={onHold} />
          {!isInline && (
            <section className="stack led">
              <h3>What led to it</h3>
              <Loaded query={background}>{(found) => <Background of={found} />}</Loaded>
            </section>
          )}
        </Cheque>
      )}
    </Loaded>
  );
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

function Decision({ of, shown, onHold }: { of: Approval; shown?: Sent } & Pick<CardProps, "onHold">) {
  const { me } = useSession();
  const [drafts, setDrafts] = useState<Drafts>();
  const { changed, unread } = readDrafts(of, drafts ?? {});
  const decide = useMove((api, form: FormData) => {
    const verb = form.get("verb") as "approve" | "edit" | "reject" | "same";
    const body = { reason: String(form.get("reason")).trim() || null, rest_of_node: form.has("rest_of_node") };
    if (verb === "same")
      return api.POST("/v1/approvals/{id}/same", { ...byId(of.id), body: { ...body, effect: shown!.id } });
    if (verb === "edit")
      return api.POST("/v1/approvals/{id}/approve", { ...byId(of.id), body: { ...body, arguments: changed } });
    return api.POST(`/v1/approvals/{id}/${verb}`, { ...byId(of.id), body });
  });
  const send = (form: FormData) => (onHold?.(true), decide.mutate(form, { onSuccess: () => onHold?.(false) }));
  const missing = missingRoles(me, of);
  const hasSigned = of.approved_by.includes(me.id);
  const isOwn = of.requester === me.id && !of.self_approval;
  return (
    <>
      {decide.error && <Failure error={new Error(`${verdictOn(decide.error)} ${decide.error.message}`)} />}
      {decide.isSuccess && drafts && of.status === "void" && <p className="notice good">Your change was recorded.</p>}
      <div role="status">{of.status !== "pending" && <Outcome of={of} />}</div>
      {of.status === "pending" && missing.length > 0 && (
        <p className="notice">
          Someone with the role <Text>{missing.join(" and ")}</Text>
          {of.doubtful && of.roles.length > 0 && ", or an operator,"} has to decide this.
        </p>
      )}
      {of.status === "pending" && !missing.length && (
        <form className="stack" onSubmit={submitting(send)}>
          {hasSigned && <p className="notice good">You have approved this. It waits for someone else.</p>}
          {isOwn && <p className="notice">You asked for this, so someone else has to approve it.</p>}
          {drafts && <EditFields of={of} drafts={drafts} onChange={setDrafts} />}
          <label>
            Reason (optional)
            {/* Not an input, in which Enter would press the first button. */}
            <textarea name="reason" rows={1} maxLength={2000} />
          </label>
          {of.doubtful && (
            <label className="check">
              <input type="checkbox" name="rest_of_node" />
              <span>
                Give this answer for the rest of the node <Exact>{of.node}</Exact> too
              </span>
            </label>
          )}
          {/* The second press of a double click may have been meant for a card that has just gone. */}
          <div className="buttons" onClick={(event) => event.detail > 1 && event.preventDefault()}>
            {drafts ? (
              <button
                name="verb"
                value="edit"
                className="primary"
                disabled={decide.isPending || unread.length > 0 || !Object.keys(changed).length}
              >
                Approve with this change
              </button>
            ) : (
              <button
                name="verb"
                value="approve"
                className={of.doubtful ? undefined : "primary"}
                disabled={decide.isPending || hasSigned || isOwn}
              >
                {of.doubtful ? "It is new: send it" : "Approve"}
              </button>
            )}
            {of.editable.length > 0 && !isOwn && (
              <button type="button" disabled={decide.isPending} onClick={() => setDrafts(drafts ? undefined : {})}>
                {drafts ? "Discard the change" : "Change it"}
              </button>
            )}
            {of.doubtful && shown && (
              <button name="verb" value="same" disabled={decide.isPending}>
                {isItself(of, shown) ? "It was already done" : "It is the same"}
              </button>
            )}
            <button name="verb" value="reject" className="danger" disabled={decide.isPending}>
              Reject
            </button>
          </div>
          {of.doubtful && shown && isItself(of, shown) && (
            <p className="quiet">If it was already done, nothing is sent, and you are asked for its result.</p>
          )}
          {of.doubtful && shown && !isItself(of, shown) && (
            <p className="quiet">
              If it is the same, nothing is sent, and the call gets the outcome of effect{" "}
              <span className="id">{shown.id.slice(0, 8)}</span>.
            </p>
          )}
        </form>
      )}
    </>
  );
}

/** An operator may answer any doubtful call, and its requester has no say as such. */
function missingRoles(me: Schemas["Me"], { roles, doubtful }: Approval) {
  if (doubtful && hasRole(me, "operator")) return [];
  return doubtful && !roles.length ? ["operator"] : roles.filter((role) => !hasRole(me, role));
}

function verdictOn(error: Error) {
  const status = "status" in error ? Number(error.status) : 0;
  return status >= 400 && status < 500 ? "Your decision was not recorded." : "Your decision may not have arrived.";
}

function Outcome({ of }: { of: Approval }) {
  const { status, decided_by, decided_at, reason, same_as, rest_of_node } = of;
  if (status === "expired") return <p className="notice">It expired, and nothing was sent.</p>;
  if (status === "void") return <Successor of={of} />;
  return (
    <p className={`notice ${toneOf(status)}`}>
      <span>
        {same_as ? (
          <>
            {same_as === of.effect_id ? "Found to be done already, as effect" : "Found to be the same as effect"}{" "}
            <EffectLink id={same_as} />
          </>
        ) : status === "rejected" ? (
          "Rejected"
        ) : (
          "Approved"
        )}
        {rest_of_node && ", with the rest of its node,"} by <Text>{decided_by ?? ""}</Text>,{" "}
        {decided_at && <When at={decided_at} />}
        {reason && <Text>{`: ${reason}`}</Text>}
      </span>
    </p>
  );
}

function Background({ of: { messages, steps } }: { of: Schemas["Background"] }) {
  return (
    <>
      <ol className="said">
        {messages.map((it, at) => (
          <li key={at}>
            <span className="label">{SPEAKERS[it.role] ?? it.role}</span>
            <div className={it.role}>
              <Text>{it.is_cut ? `${it.text}…` : it.text}</Text>
              {it.calls.length > 0 && (
                <div className="quiet">
                  calls <Exact>{it.calls.join(", ")}</Exact>
                </div>
              )}
            </div>
          </li>
        ))}
      </ol>
      <p className="quiet">
        {steps.length ? <Text>{`Steps: ${steps.join(" → ")}`}</Text> : "It is the run's first step."}
      </p>
    </>
  );
}
