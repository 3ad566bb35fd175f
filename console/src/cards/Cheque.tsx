import type { ReactNode } from "react";
import { Facts } from "../ui/parts";
import { Text } from "../ui/text";

/** What every card in the inbox looks like: a stub of facts, beside what there is to decide. */
export const Cheque = (props: { label: string; stub: Record<string, ReactNode>; children: ReactNode }) => (
  <article className="card cheque" aria-label={props.label}>
    <div className="stub">
      <Facts of={props.stub} />
    </div>
    <div className="stack">{props.children}</div>
  </article>
);

export const Summary = ({ of }: { of: string | null }) =>
  of && (
    <p className="summary">
      <Text>{of}</Text>
    </p>
  );
