import type { Schemas } from "@counterfoil/client";
import { When } from "../ui/parts";
import { Text } from "../ui/text";

const VERBS: Record<string, string> = { rejected: "Rejected", same: "Found to be a repeat" };

export const Signatures = ({ of }: { of: Schemas["Approval"] }) =>
  of.decided_by && (
    <ol className="signatures" aria-label="Decisions">
      <li>
        {VERBS[of.status] ?? "Approved"} by <Text>{of.decided_by}</Text>, <When at={of.decided_at!} />
        {of.reason && <Text>{`: ${of.reason}`}</Text>}
      </li>
    </ol>
  );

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

const Signature = ({ at, reason, children }: { at: string; reason: string | null; children: React.ReactNode }) => (
  <li>
    {children}, <When at={at} />
    {reason && (
      <blockquote>
        <Text>{reason}</Text>
      </blockquote>
    )}
  </li>
);
