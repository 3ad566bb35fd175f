// A list beside one open item, so that new arrivals never move the button that someone is about to press.
import { useEffect, useLayoutEffect, useRef, useState } from "react";
import { go, useTitle } from "../address";
import { Finder } from "./Finder";
import { List } from "./List";
import { OpenItem, isKind } from "./OpenItem";
import { useQueue } from "./queue";
import type { Row } from "./rows";
import { Shortcuts } from "./Shortcuts";

/** The next page is read when the open item is this near the end. */
const AHEAD = 3;

const isWide = () => matchMedia("(width >= 56rem)").matches;

export function Inbox({ kind, id }: { kind?: string; id?: string }) {
  useTitle("Inbox");
  const { query, rows, held, found, place, addressOf, isHers, toggle } = useQueue();
  const open = id && isKind(kind) ? `${kind}/${id}` : undefined;
  const at = rows.findIndex((it) => it.path === open);
  const list = useRef<HTMLElement>(null);
  const detail = useRef<HTMLDivElement>(null);
  const search = useRef<HTMLInputElement>(null);
  const lineOf = (path?: string) => list.current?.querySelector(`[data-path="${CSS.escape(path ?? "")}"]`);

  // The card takes the focus, and never one of its buttons, so the key that opened it can do nothing more.
  const [openings, setOpenings] = useState(0);
  const onOpen = () => setOpenings((count) => count + 1);
  useEffect(() => void (openings && detail.current?.focus({ preventScroll: true })), [openings]);

  function show(row?: Row) {
    go(addressOf(row?.path), { replace: !!open });
    lineOf(row?.path)?.scrollIntoView({ block: "nearest" });
    onOpen();
  }

  const first = rows.find(isHers) ?? rows.find((it) => !it.isGone);
  useEffect(() => void (!open && first && isWide() && go(addressOf(first.path), { replace: true })), [open, first]);

  const isNearEnd = at >= 0 && at >= rows.length - AHEAD && query.hasNextPage && !query.isFetching && !query.error;
  useEffect(() => void (isNearEnd && !held.length && query.fetchNextPage()), [isNearEnd]);

  useLayoutEffect(() => void (list.current!.scrollTop = place.top), [place]);
  useLayoutEffect(() => {
    scrollTo(0, 0);
    // She is back: from the card on a phone, or from another page beside the card.
    const isBack = isWide() ? open === place.path : !open;
    const left = isBack ? lineOf(place.path) : undefined;
    left?.scrollIntoView({ block: "nearest" });
    left?.querySelector("a")?.focus({ preventScroll: true });
    place.path = open;
  }, [open]);

  const next = [...rows.slice(at + 1), ...held, ...rows].find((it) => isHers(it) && it.path !== open);
  const step = (row?: Row) => row && show(row);
  return (
    <div className={open ? "inbox is-open" : "inbox"}>
      <section
        className="queue"
        aria-labelledby="inbox"
        ref={list}
        onScroll={({ currentTarget }) => (place.top = currentTarget.scrollTop)}
      >
        <header className="line">
          <h1 id="inbox">Inbox</h1>
          <Shortcuts
            moves={{
              j: () => step(rows[at + 1]),
              k: () => step(rows[at - 1]),
              "/": () => (open && !isWide() ? show() : search.current?.select()),
              x: () => rows[at] && toggle(rows[at]),
            }}
          />
        </header>
        <Finder field={search} onEnter={() => list.current?.querySelector<HTMLElement>(".tools")?.focus()} />
        <List open={open} onOpen={onOpen} />
      </section>
      {open && isKind(kind) && (
        <div className="detail" ref={detail} tabIndex={-1}>
          <OpenItem
            key={open}
            kind={kind}
            id={id!}
            isOver={!!found && (at < 0 ? !query.hasNextPage && !held.some((it) => it.id === id) : rows[at].isGone)}
            hasNext={!!next}
            onNext={() => show(next)}
          />
        </div>
      )}
    </div>
  );
}
