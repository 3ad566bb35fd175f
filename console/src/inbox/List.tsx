import { useState } from "react";
import { Link } from "wouter";
import { OutcomeBadge } from "../cards/Outcome";
import { restOf } from "../cards/question/reading";
import { When } from "../ui/parts";
import { Empty, Failure, Loading } from "../ui/states";
import { Brief, Text } from "../ui/text";
import { AT_ONCE, useQueue } from "./queue";
import { Review } from "./Review";
import { KINDS, asDecided, titleOf, type Row } from "./rows";

const SOON_MS = 3_600_000;

export function List({ open, onOpen }: { open?: string; onOpen: () => void }) {
  const { query, rows, found } = useQueue();
  return (
    <>
      <Tools />
      {!found && !query.error && <Loading />}
      <ul>
        {rows.map((it) => (
          <Line key={it.path} of={it} isOpen={it.path === open} onOpen={onOpen} />
        ))}
      </ul>
      <Failure error={query.error} retry={query.refetch} />
      {found?.all === 0 && <Nothing />}
      {query.hasNextPage && (
        <button className="more" onClick={() => query.fetchNextPage()}>
          Show more
        </button>
      )}
    </>
  );
}

function Nothing() {
  const { rows, wanted, whole } = useQueue();
  if (!whole?.waiting.all)
    return (
      <Empty title="Nothing is waiting for you">Requests to approve and questions appear here as they come.</Empty>
    );
  if (wanted.run && !wanted.search)
    return <Empty title="Nothing here waits for you">It may have been decided already, or be for someone else.</Empty>;
  return (
    <Empty title={`Nothing ${rows.length ? "else" : "that waits"} fits`}>Try other words, or fewer filters.</Empty>
  );
}

/** It is always there and always as high, so that no row moves when it has something to offer. */
function Tools() {
  const { rows, held, found, choosable, chosen, choose, tidy } = useQueue();
  // The review is of these very requests, whatever the list does meanwhile.
  const [reviewed, setReviewed] = useState<Row[]>();
  const isFull = chosen.length > 0 && chosen.length === Math.min(choosable.length, AT_ONCE);
  return (
    <div className="tools" tabIndex={-1}>
      <label className="pick">
        <input
          type="checkbox"
          aria-label={`Select all shown, up to ${AT_ONCE}`}
          disabled={!choosable.length}
          checked={isFull}
          ref={(box) => void (box && (box.indeterminate = chosen.length > 0 && !isFull))}
          onChange={() => choose(isFull ? [] : choosable)}
        />
      </label>
      <span className="quiet tally">
        {chosen.length > 0
          ? `${chosen.length} selected${chosen.length === AT_ONCE ? ", the most at once" : ""}`
          : found && `${found.mine} for you${found.all > found.mine ? `, ${found.all - found.mine} for others` : ""}`}
      </span>
      {chosen.length > 0 ? (
        <button key="review" className="primary" onClick={() => setReviewed(chosen)}>
          Review {chosen.length}
        </button>
      ) : (
        (held.length > 0 || rows.some((it) => it.isGone)) && (
          <button className={held.length ? "primary" : undefined} onClick={tidy}>
            {held.length ? "Show new" : "Clear finished"}
          </button>
        )
      )}
      {reviewed && <Review of={reviewed} onClose={() => setReviewed(undefined)} />}
    </div>
  );
}

function Line({ of, isOpen, onOpen }: { of: Row; isOpen: boolean; onOpen: () => void }) {
  const { addressOf, choosable, chosen, toggle, isHers, decisions } = useQueue();
  const shown = asDecided(of, decisions.approvals[of.id]);
  const title = titleOf(shown);
  const isChosen = chosen.includes(of);
  const detail = of.kind === "question" ? restOf(of.question) : shown.arguments;
  return (
    <li className={isHers(of) ? undefined : "is-idle"} data-path={of.path}>
      {choosable.includes(of) && (
        <label className="pick">
          <input
            type="checkbox"
            aria-label={`Select ${title}`}
            checked={isChosen}
            disabled={!isChosen && chosen.length >= AT_ONCE}
            onChange={() => toggle(of)}
          />
        </label>
      )}
      <Link to={addressOf(of.path)} aria-current={isOpen} onClick={onOpen}>
        <strong>
          <Text>{title.slice(0, 300)}</Text>
        </strong>
        <span className="line">
          <span className={`kind ${of.kind}`}>{KINDS[of.kind]}</span>
          <Standing of={of} />
        </span>
        {detail !== undefined && <Brief of={detail} />}
      </Link>
    </li>
  );
}

function Standing({ of }: { of: Row }) {
  const { approvals } = useQueue().decisions;
  const decided = approvals[of.id];
  if (decided) return <OutcomeBadge of={decided} />;
  if (decided === null) return <span>Recorded</span>;
  if (of.isGone) return <span>No longer needs you</span>;
  if (!of.can_decide) return <span>Waits for someone else</span>;
  if (of.expires_at && Date.parse(of.expires_at) - Date.now() < SOON_MS)
    return (
      <span className="soon">
        Expires <When at={of.expires_at} />
      </span>
    );
  return <When at={of.created_at} />;
}
