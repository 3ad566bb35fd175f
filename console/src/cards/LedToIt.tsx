import type { Schemas } from "@counterfoil/client";
import { Exact, Text } from "../ui/text";

const SPEAKERS: Record<string, string> = { human: "Request", ai: "Agent", tool: "Result" };

export function LedToIt({ of: { messages, steps } }: { of: Schemas["Background"] }) {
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
      {(steps.length > 0 || !messages.length) && (
        <p className="quiet">
          {steps.length ? (
            <Text>{`Steps: ${steps.join(" → ")}`}</Text>
          ) : (
            "There are no earlier messages or steps to show."
          )}
        </p>
      )}
    </>
  );
}
