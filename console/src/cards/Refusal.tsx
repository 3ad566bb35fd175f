import { Refused } from "@counterfoil/client";
import { inPlainWords, isRefusal } from "../ui/refusals";
import { Text } from "../ui/text";
import { useShown } from "./Cheque";

export const codeOf = (error: Error | null) => (error instanceof Refused ? error.code : undefined);

/** Says why a decision was not taken. `words` has our own for the codes whose message is written for programmers. */
export function Refusal({ error, words = {} }: { error: Error | null; words?: Record<string, string | undefined> }) {
  const element = useShown<HTMLDivElement>(error);
  if (!error) return;
  const isRefused = isRefusal(error);
  const verdict = isRefused ? "Your decision was not recorded." : "Your decision may not have arrived.";
  return (
    <div className="notice bad" role="alert" ref={element}>
      <Text>{`${verdict} ${words[codeOf(error) ?? ""] ?? inPlainWords(error)}`}</Text>
    </div>
  );
}
