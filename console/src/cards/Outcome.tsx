// What has come of an approval, in an approver's words. Only what was done is green.
import type { Schemas } from "@counterfoil/client";
import type { ReactNode } from "react";
import { useSession } from "../session";
import { Text, Value } from "../ui/text";
import { mayApprove } from "./useApproval";

type Approval = Schemas["Approval"];
export type Words = { tone: string; badge: string; title: string; detail?: string };

const NOT_SENT = "Nothing was sent.";

export const WORDS: Record<Schemas["OutcomeStatus"], Words> = {
  signed: { tone: "warn", badge: "Needs another approver", title: "Waiting for another approver" },
  approved: { tone: "busy", badge: "Not sent yet", title: "Approved, and not sent yet" },
  sending: { tone: "busy", badge: "Being sent", title: "It is being sent" },
  accepted: {
    tone: "busy",
    badge: "With the service",
    title: "The service is working on it",
    detail: "It has the request, and has not said yet how it went.",
  },
  done: { tone: "good", badge: "Done", title: "Done" },
  refused: { tone: "bad", badge: "Refused", title: "The service refused it" },
  failed: { tone: "bad", badge: "Not done", title: "It did not happen" },
  unknown: {
    tone: "warn",
    badge: "Not known",
    title: "It is not known whether it happened",
    detail: "It has to be checked with the service, so do not ask for it again.",
  },
  undone: { tone: "plain", badge: "Undone", title: "It was done, and has been undone since" },
  blocked: { tone: "bad", badge: "Blocked", title: "It was blocked" },
  cancelled: { tone: "plain", badge: "Cancelled", title: "Cancelled", detail: NOT_SENT },
  run_failed: { tone: "bad", badge: "Not sent", title: "It was not sent" },
  expired: { tone: "plain", badge: "Expired", title: "It expired", detail: "Its time ran out before it was done." },
  rejected: { tone: "bad", badge: "Rejected", title: "Rejected", detail: NOT_SENT },
  same: { tone: "plain", badge: "A repeat", title: "It is a repeat, so it was not sent again" },
  replaced: { tone: "plain", badge: "Replaced", title: "It was replaced" },
  withdrawn: { tone: "plain", badge: "Withdrawn", title: "This request no longer stands" },
};

const OF_BUDGET: Partial<Record<Schemas["OutcomeStatus"], Partial<Words>>> = {
  done: { detail: "The limit was raised." },
  rejected: { detail: "The limit stays, so its run was stopped." },
  expired: { detail: "Nobody raised the limit in time, so its run was stopped." },
  cancelled: { detail: "The limit stays." },
  run_failed: { badge: "Not raised", title: "The limit was not raised" },
};

function wordsFor({ outcome, effect_id, approvers, approved_by }: Approval): Words {
  if (!outcome) return { tone: "warn", badge: "Waiting", title: "Waiting for a decision" };
  const words = { ...WORDS[outcome.status], ...(effect_id ? {} : OF_BUDGET[outcome.status]) };
  if (outcome.status !== "signed") return words;
  return { ...words, detail: `It has ${approved_by.length} of the ${approvers} approvals that it needs.` };
}

export function OutcomeBadge({ of }: { of: Approval }) {
  const { tone, badge } = wordsFor(of);
  return <span className={`status ${tone}`}>{badge}</span>;
}

type VerdictProps = Omit<Words, "badge"> & { reason?: string | null; result?: unknown; children?: ReactNode };

export const Verdict = (props: VerdictProps) => (
  <div className={`notice outcome ${props.tone}`}>
    <strong>{props.title}</strong>
    {(props.reason || props.detail) && (
      <p>
        {props.reason && <Text>{props.reason}</Text>}
        {props.detail && ` ${props.detail}`}
      </p>
    )}
    {props.result !== null && props.result !== undefined && (
      <section aria-label="The result">
        {typeof props.result === "string" ? <Text>{props.result}</Text> : <Value of={props.result} />}
      </section>
    )}
    {props.children}
  </div>
);

export function Outcome({ of, children }: { of: Approval; children?: ReactNode }) {
  const { me } = useSession();
  if (!of.outcome) return;
  const { status, reason, result, settled_by } = of.outcome;
  // The reason for a decision stands beside its maker's name.
  const isDecision = status === "rejected" || status === "same";
  const why = settled_by ? `${settled_by} checked, and will not have it sent again: ${reason}` : reason;
  const words = wordsFor(of);
  // "Another approver" would read as someone else, to the very person who is waited for.
  if (status === "signed" && mayApprove(me, of)) words.title = "It needs another approval, which you can give";
  return (
    <Verdict {...words} reason={isDecision ? null : why} result={result}>
      {children}
    </Verdict>
  );
}
