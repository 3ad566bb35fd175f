import { useEffect, useRef, type ReactNode } from "react";
import { guard } from "../ui/guard";
import { Facts } from "../ui/parts";
import { Exact, Text } from "../ui/text";

export interface CardProps {
  id: string;
  isInline?: boolean;
  /** True from when a decision is sent until it is known to be recorded. Till then the card has to stay on show. */
  onHold?: (isHeld: boolean) => void;
  /** Called once the card's own decision is recorded. */
  onDecided?: () => void;
}

/** What every card in the inbox looks like: what there is to decide, and a stub of facts beside or below it. */
export const Cheque = (props: { label: string; stub: Record<string, ReactNode>; children: ReactNode }) => (
  <article className="card cheque" aria-label={props.label} ref={guard}>
    <div className="stack face">{props.children}</div>
    <div className="stub">
      <Facts of={props.stub} />
    </div>
  </article>
);

/** The summary leads. An action that has none goes by its name. */
export const Heading = ({
  kind,
  name,
  summary,
  by,
}: {
  kind: string;
  name?: string;
  summary: string | null;
  by?: string;
}) => (
  <header>
    <p className="label">
      {kind}
      {summary && name && (
        <>
          {" · "}
          <Exact>{name}</Exact>
        </>
      )}
      {by && <Text>{` · asked by ${by}`}</Text>}
    </p>
    <h2>{summary ? <Text>{summary}</Text> : <Exact>{name ?? ""}</Exact>}</h2>
  </header>
);

/** Returns a ref whose element is brought into view whenever `news` is new, since a card's buttons may be far from it. */
export function useShown<T extends HTMLElement>(news: unknown) {
  const element = useRef<T>(null);
  useEffect(() => void (news && element.current?.scrollIntoView({ block: "nearest" })), [news]);
  return element;
}
