// A graph's state or result, for reading: its messages as a chat, and the rest as labelled values.
import { Fragment } from "react";
import { isBlank, wordsFor } from "../ui/form/Input";
import { inWords } from "../ui/form/shape";
import { Brief, Exact, Text, Value, isRecord } from "../ui/text";

export interface Message {
  type?: string;
  role?: string;
  name?: string;
  content: string | (string | { text?: string } | null)[];
  tool_calls?: { name: string; args: unknown }[];
}

export const isHers = ({ type, role }: Message) => type === "human" || role === "user" || role === "human";

export const textOf = ({ content }: Message) =>
  typeof content === "string"
    ? content
    : content.map((it) => (typeof it === "string" ? it : (it?.text ?? ""))).join("");

const isMessage = (it: unknown): it is Message =>
  isRecord(it) &&
  (typeof it.role === "string" || ["human", "ai", "tool", "system", "AIMessageChunk"].includes(String(it.type))) &&
  (typeof it.content === "string" || Array.isArray(it.content));

/** Splits an output into its messages and the rest, either of which may be missing. */
export function partsOf(output: unknown): { messages?: Message[]; rest?: unknown } {
  if (isMessage(output)) return { messages: [output] };
  if (Array.isArray(output) && output.length && output.every(isMessage)) return { messages: output };
  const { messages, ...rest } = isRecord(output) ? output : { messages: undefined };
  if (!Array.isArray(messages) || !messages.every(isMessage)) return { rest: output ?? undefined };
  return { messages, rest: Object.keys(rest).length ? rest : undefined };
}

/** A run's `request` is a message, or the start of an input's JSON, which reads better without its punctuation. */
export const requestInWords = (request: string | null) =>
  request?.startsWith('{"')
    ? request.replace(/"((?:[^"\\]|\\.)*)(?:"|$)|[{}[\]]|([:,])/g, (_, text, mark) => text ?? (mark ? `${mark} ` : ""))
    : request;

export function Bubble({ of }: { of: Message }) {
  const [text, kind] = [textOf(of), of.role ?? of.type];
  if (kind === "tool" || kind === "system")
    return (
      <details className="aside">
        <summary>
          {kind === "system" ? (
            "Its instructions"
          ) : (
            <>
              Result of <Exact>{of.name ?? "a tool"}</Exact>
            </>
          )}
        </summary>
        <Exact>{text}</Exact>
      </details>
    );
  return (
    <>
      {text && (
        <div className={isHers(of) ? "bubble human" : "bubble ai"}>
          <Text>{text}</Text>
        </div>
      )}
      {of.tool_calls?.map((call, at) => (
        <div key={at} className="aside call">
          <Exact>{String(call.name ?? "")}</Exact> <Brief of={call.args ?? call} />
        </div>
      ))}
    </>
  );
}

export function Readable({ of }: { of: unknown }) {
  if (isMessage(of)) return <Text>{textOf(of)}</Text>;
  if (isBlank(of)) return <span className="quiet">Nothing</span>;
  if (typeof of === "string" || typeof of === "boolean") return <Text>{wordsFor(of)}</Text>;
  if (Array.isArray(of))
    return (
      <ol className="readable">
        {of.map((it, at) => (
          <li key={at}>
            <Readable of={it} />
          </li>
        ))}
      </ol>
    );
  if (!isRecord(of)) return <Value of={of} />;
  return (
    <dl className="value readable">
      {Object.entries(of).map(([name, it]) => (
        <Fragment key={name}>
          <dt>
            <Text>{inWords(name)}</Text>
          </dt>
          <dd>
            <Readable of={it} />
          </dd>
        </Fragment>
      ))}
    </dl>
  );
}
