import type { Schemas } from "@counterfoil/client";
import type { ReactNode } from "react";
import { When } from "../ui/parts";
import { Text } from "../ui/text";

type Approval = Schemas["Approval"];

const VERBS: Record<Schemas["DecisionKind"], string> = {
  approved: "Approved",
  rejected: "Rejected",
  same: "Found to be a repeat",
  edited: "Changed",
};

/** Each person's decision and reason, from the change that led to this approval onwards. */
export function Signatures({ of, replaced }: { of: Approval; replaced?: Approval | null }) {
  // An editor who could approve the new values did so with the same reason.
  const edits = (replaced?.decisions ?? []).filter((it) => it.kind === "edited");
  const isEditor = (by: string) => edits.some((it) => it.by === by);
  const all = [...edits.filter((it) => !of.approved_by.includes(it.by)), ...of.decisions];
  return (
    all.length > 0 && (
      <ol className="signatures" aria-label="Decisions">
        {all.map(({ kind, by, via, at, reason }, index) => (
          <Signature key={index} at={at} reason={reason}>
            {kind === "approved" && isEditor(by) ? "Changed and approved" : VERBS[kind]}
            {of.rest_of_node && index === all.length - 1 && ", with the others like it,"} by{" "}
            <Text>{via ? `${by}, through ${via}` : by}</Text>
          </Signature>
        ))}
      </ol>
    )
  );
}

const FINDINGS: Record<Schemas["Settlement"]["said"], string> = {
  applied: "found that it happened",
  never_applied: "found that it had not happened, and had it sent again",
  declined: "found that it did not happen",
  dismissed: "let it stand, without its undo",
};

/** What operators have said of an effect, and why. */
export const Settlements = ({ of }: { of: Schemas["Settlement"][] }) =>
  of.length > 0 && (
    <ol className="signatures" aria-label="What operators have said">
      {of.map(({ by, said, at, reason }, index) => (
        <Signature key={index} at={at} reason={reason}>
          <Text>{by}</Text> {FINDINGS[said]}
        </Signature>
      ))}
    </ol>
  );

const Signature = ({ at, reason, children }: { at: string; reason: string | null; children: ReactNode }) => (
  <li>
    {children}, <When at={at} />
    {reason && (
      <blockquote>
        <Text>{reason}</Text>
      </blockquote>
    )}
  </li>
);
