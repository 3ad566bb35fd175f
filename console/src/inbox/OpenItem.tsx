import { useEffect, useRef, useState } from "react";
import { Link } from "wouter";
import { ApprovalCard } from "../cards/ApprovalCard";
import { EffectCard } from "../cards/EffectCard";
import { QuestionCard } from "../cards/QuestionCard";
import { useApproval } from "../cards/useApproval";
import { useQueue } from "./queue";

const CARDS = { approval: ApprovalCard, question: QuestionCard, effect: EffectCard, stuck: EffectCard };

export const isKind = (kind?: string): kind is keyof typeof CARDS => !!kind && Object.hasOwn(CARDS, kind);

interface OpenItemProps {
  kind: keyof typeof CARDS;
  id: string;
  /** Whether it has left the list, as when someone else has decided it. */
  isOver: boolean;
  hasNext: boolean;
  onNext: () => void;
}

/** Once a card is decided it stays, with its outcome, and "Next" is under her finger. */
export function OpenItem({ kind, id, isOver, hasNext, onNext }: OpenItemProps) {
  const { addressOf, decisions } = useQueue();
  const [decided, setDecided] = useState(0);
  const onward = useRef<HTMLButtonElement>(null);
  useEffect(() => void (decided && onward.current?.focus({ preventScroll: true })), [decided]);

  function onDecided() {
    setDecided((count) => count + 1);
    if (kind === "approval") decisions.follow(id);
  }

  const Card = CARDS[kind];
  return (
    <>
      <Link to={addressOf()} className="back">
        ← Inbox
      </Link>
      <Card id={id} onDecided={onDecided} />
      {kind === "approval" && <MarkTold id={id} />}
      {(decided > 0 || isOver) && (
        <div className="onward">
          <button
            ref={onward}
            className="primary"
            // The key or the click that decided must not also take the outcome away.
            onKeyDown={(event) => event.repeat && event.key === "Enter" && event.preventDefault()}
            onClick={({ detail }) => detail < 2 && onNext()}
          >
            {hasNext ? "Next" : "Back to the list"}
          </button>
        </div>
      )}
    </>
  );
}

/** What the card itself has shown her needs no telling later. */
function MarkTold({ id }: { id: string }) {
  const shown = useApproval(id).data?.approval;
  const { markTold } = useQueue().decisions;
  useEffect(() => shown && markTold(shown), [shown]);
  return null;
}
