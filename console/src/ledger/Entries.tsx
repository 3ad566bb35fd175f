// What the lists of past actions and approvals share: their rows, and the page that a row opens.
import { useEffect, type ReactNode } from "react";
import { Link } from "wouter";
import { useAddress, useSearchText } from "../address";
import type { Pages } from "../session";
import { When } from "../ui/parts";
import { Loaded, More } from "../ui/states";
import { Brief, Exact, Text } from "../ui/text";

export type Entry = {
  name: string;
  summary: string | null;
  arguments: unknown;
  badge: ReactNode;
  /** Who had a hand in it, as a sentence. */
  people: string;
  at: string;
};

/** The row to come back to, so that going back keeps the place in a long list. */
let opened: string | undefined;

function comeBack(link: HTMLAnchorElement | null) {
  if (!link || link.hash !== opened) return;
  opened = undefined;
  link.focus({ preventScroll: true });
  link.scrollIntoView({ block: "center" });
}

type Props<T> = { of: Pages<T>; entryOf: (item: T) => Entry; otherwise: ReactNode };

export function Entries<T extends { id: string }>({ of, entryOf, otherwise }: Props<T>) {
  const [[path], search] = [useAddress(), useSearchText()];
  const row = (item: T) => <Row key={item.id} to={`${path}/${item.id}${search && `?${search}`}`} of={entryOf(item)} />;
  return (
    <>
      <Loaded query={of}>
        {/* A project's own auth can leave a page empty, with more to come. */}
        {(items) => (items.length ? <ol className="entries">{items.map(row)}</ol> : !of.hasNextPage && otherwise)}
      </Loaded>
      <More of={of} />
    </>
  );
}

const Row = ({ to, of }: { to: string; of: Entry }) => (
  <li>
    <Link to={to} ref={comeBack} onClick={() => (opened = `#${to}`)}>
      <strong>{of.summary ? <Text>{of.summary}</Text> : <Exact>{of.name}</Exact>}</strong> {of.badge}{" "}
      <span className="call">
        {of.summary && <Exact>{of.name}</Exact>} <Brief of={of.arguments} />
      </span>{" "}
      <span className="people">
        <Text>{of.people}</Text>
      </span>{" "}
      <When at={of.at} />
    </Link>
  </li>
);

/** One row's card, with the way back to its list as that was filtered. */
export function EntryPage({ list, id, children }: { list: string; id: string; children: ReactNode }) {
  const search = useSearchText();
  useEffect(() => void scrollTo(0, 0), [id]);
  return (
    <div className="stack narrow">
      <h1>
        <Link to={`/${list.toLowerCase()}${search && `?${search}`}`}>{list}</Link> /{" "}
        <span className="id">{id.slice(0, 8)}</span>
      </h1>
      {children}
    </div>
  );
}

export const through = (person: string, via?: string | null) => (via ? `${person} through ${via}` : person);
