import type { Schemas } from "@counterfoil/client";
import { When } from "../ui/parts";
import { Verdict, WORDS, type Words } from "./Outcome";
import { LinkIfOpen } from "./links";

export type Known = { effect: Schemas["Effect"]; background: Schemas["EffectBackground"] };

function wordsFor({ effect: { status, attempts, reference, error }, background }: Known): Words {
  if (background.is_contradicted)
    return { ...WORDS.unknown, title: "The service has contradicted the outcome that is on record" };
  if (background.is_to_be_resent) return { ...WORDS.sending, title: "It is about to be sent again" };
  if (status === "unknown" && attempts > 1)
    return { ...WORDS.unknown, detail: `It was sent again. Attempt ${attempts} got no answer either.` };
  if (status === "unknown")
    return { ...WORDS.unknown, detail: `It was ${reference ? "accepted" : "sent"}, and no answer says how it went.` };
  if (status === "failed") return background.is_refused ? WORDS.refused : WORDS.failed;
  if (status === "abandoned") return { ...WORDS.withdrawn, title: "It was never sent" };
  if (status === "proposed") return { ...WORDS.signed, title: "It has not been sent yet" };
  if (status === "committed" && error)
    return { ...WORDS.done, tone: "warn", title: "Done, but its result is unusable" };
  return WORDS[({ started: "sending", accepted: "accepted", committed: "done", undone: "undone" } as const)[status]];
}

/** How an effect stands, in the words that its approval's card has too. */
export function EffectOutcome({ effect, background }: Known) {
  const isUnknown = effect.status === "unknown";
  return (
    <Verdict
      {...wordsFor({ effect, background })}
      reason={isUnknown ? null : effect.error?.message}
      result={effect.result}
    >
      {background.accepted_until && (
        <p>
          With no word by <When at={background.accepted_until} />, it becomes unknown.
        </p>
      )}
      {effect.undone_by && (
        <p>
          <LinkIfOpen kind="effects" id={effect.undone_by}>
            Another action
          </LinkIfOpen>{" "}
          undid it, <When at={effect.updated_at} />.
        </p>
      )}
    </Verdict>
  );
}
