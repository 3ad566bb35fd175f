import type { Schemas } from "@counterfoil/client";
import { ApprovalList, DID } from "../ledger/Approvals";
import { through } from "../ledger/Entries";
import { useSession } from "../session";
import { Empty } from "../ui/states";

/** A chat bot may spell a name in another way than the sign-in does. The server folds names likewise. */
const folded = (name: string) =>
  name
    .normalize("NFKC")
    .replace(/[\p{Cf}\s]/gu, "")
    .toUpperCase()
    .toLowerCase();

export function Decided() {
  const { me } = useSession();

  function tell({ decisions, asked, created_at }: Schemas["Approval"]) {
    const mine = decisions.findLast((it) => folded(it.by) === folded(me.id));
    if (!mine) return { people: "", at: created_at };
    const did = `You ${DID[mine.kind]}${asked && mine.kind === "approved" ? " with changed values" : ""}`;
    return { people: through(did, mine.via) + (mine.reason ? `: ${mine.reason}` : ""), at: mine.at };
  }

  return (
    <ApprovalList
      title="Decided"
      about="What you approved, rejected or changed, and how each ended."
      decidedBy="me"
      tell={tell}
      otherwise={
        <Empty title="No decisions of yours to show">They appear here for as long as you have the role for them.</Empty>
      }
    />
  );
}
