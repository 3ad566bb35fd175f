// Whatever a model or a user wrote is shown through these.
import { Fragment, type ReactNode } from "react";

// Controls, formats such as the ones that change direction, and whatever draws nothing or passes for a space.
const UNSEEN = /((?![ \n])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/u;
// Prose needs these, for emoji and for several scripts. In an argument they are marked too.
const ORDINARY = /[\t\r\u00a0\u200c\u200d\u202f\u3000\ufe0f]|\ufe0e/u;

export function marked(text: string, isExact: boolean): ReactNode[] {
  return text.split(UNSEEN).map((part, at) => {
    if (at % 2 === 0 || (!isExact && ORDINARY.test(part))) return part;
    const code = part.codePointAt(0)!.toString(16).toUpperCase().padStart(4, "0");
    return (
      <mark key={at} className="unseen" title="A character that is invisible, or changes the direction of text">
        U+{code}
      </mark>
    );
  });
}

export const Text = ({ children }: { children: string }) => <bdi className="text">{marked(children, false)}</bdi>;

export const Exact = ({ children }: { children: string }) => <bdi className="exact">{marked(children, true)}</bdi>;

const isRaw = (value: unknown) => (JSON as { isRawJSON?: (it: unknown) => boolean }).isRawJSON?.(value);

export const isRecord = (value: unknown): value is Record<string, unknown> =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !isRaw(value);

export const isSame = (one: unknown, other: unknown) => JSON.stringify(one) === JSON.stringify(other);

/** Any JSON, whole. Text is in quotes and colour, so that neither its ends nor its type can be mistaken. */
export function Value({ of }: { of: unknown }): ReactNode {
  if (typeof of === "string")
    return (
      <span className="string">
        <Exact>{of}</Exact>
      </span>
    );
  const entries = Array.isArray(of) || isRecord(of) ? Object.entries(of) : [];
  if (entries.length)
    return (
      <dl className={Array.isArray(of) ? "value list" : "value"}>
        {entries.map(([name, value]) => (
          <Fragment key={name}>
            <dt>
              <Exact>{name}</Exact>
            </dt>
            <dd>
              <Value of={value} />
            </dd>
          </Fragment>
        ))}
      </dl>
    );
  return (
    <span className="exact">
      {JSON.stringify(of) ?? "absent"}
      {Number.isInteger(of) && !Number.isSafeInteger(of) && <mark className="unseen">rounded by this browser</mark>}
    </span>
  );
}

/** For a row of a list. It is never what a decision is made on. */
export const Brief = ({ of }: { of: unknown }) => {
  const pairs = isRecord(of) && Object.entries(of).map(([name, it]) => `${name}: ${JSON.stringify(it)}`);
  return (
    <span className="brief">
      <Exact>{(pairs ? pairs.join(", ") : JSON.stringify(of)).slice(0, 300)}</Exact>
    </span>
  );
};
