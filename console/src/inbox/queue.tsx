// The inbox's list and the place in it. They outlast the page, so that going back finds both as they were.
import type { Schemas } from "@counterfoil/client";
import { useInfiniteQuery } from "@tanstack/react-query";
import { createContext, use, useState, type ReactNode } from "react";
import { useLocation } from "wouter";
import { useCountInTitle, useFilters, withQuery } from "../address";
import { useSession } from "../session";
import { Following, useDecisions } from "./Following";
import { KINDS, merge, type Item, type Row } from "./rows";

/** The most that can be decided at once, which is also the first page. Each has to be read. */
export const AT_ONCE = 25;
export const ORDERS = { oldest: "Oldest first", newest: "Newest first", expiring: "Soonest to expire" };

const among = <T extends string>(known: Record<T, string>, given?: string) =>
  given && Object.hasOwn(known, given) ? (given as T) : undefined;

/** The filters of the inbox's address or, on another page, the last that it had. */
function useWanted() {
  const isHere = useLocation()[0].split("/")[1] === "inbox";
  const [{ search, kind, name, role, run, mine, order }] = useFilters();
  const given = { search, kind: among(KINDS, kind), name, role, run, mine, order: among(ORDERS, order) };
  const [kept, keep] = useState<Partial<typeof given>>({});
  if (isHere && withQuery("", given) !== withQuery("", kept)) keep(given);
  return isHere ? given : kept;
}

const begin = (view: string) => ({
  view,
  read: undefined as unknown,
  rows: [] as Row[],
  held: [] as Row[],
  chosen: [] as string[],
  place: { top: 0, path: undefined as string | undefined },
});

function useQueueState() {
  const { api, me } = useSession();
  const wanted = useWanted();
  const view = withQuery("", wanted);
  const filters = { ...wanted, search: wanted.search?.trim() || undefined, mine: !!wanted.mine };
  const query = useInfiniteQuery({
    queryKey: ["inbox", view],
    queryFn: ({ pageParam: cursor }) =>
      api.data(api.GET("/v1/inbox", { params: { query: { ...filters, cursor, limit: cursor ? 100 : AT_ONCE } } })),
    initialPageParam: undefined as string | undefined,
    getNextPageParam: (page) => page.next ?? undefined,
    gcTime: 0,
    enabled: !me.read_only,
  });
  const read: Item[] = query.data?.pages.flatMap((it) => it.items) ?? [];

  let [list, setList] = useState(() => begin(view));
  if (list.view !== view) setList((list = begin(view)));
  if (query.data && list.read !== query.data)
    setList((list = { ...list, read: query.data, ...merge(list.rows, read, !query.hasNextPage) }));

  // What does not depend on the filters stays while another search is on its way.
  const latest = query.data?.pages.at(-1);
  const [whole, setWhole] = useState<Pick<Schemas["Inbox"], "waiting" | "names" | "roles">>();
  if (latest && latest !== whole) setWhole(latest);

  const decisions = useDecisions();
  const isHers = (it: Row) => it.can_decide && !it.isGone && !(it.id in decisions.approvals);
  const choosable = list.rows.filter((it) => it.kind === "approval" && isHers(it));
  const chosen = choosable.filter((it) => list.chosen.includes(it.id));
  const choose = (rows: Row[]) => setList((it) => ({ ...it, chosen: rows.slice(0, AT_ONCE).map(({ id }) => id) }));
  return {
    ...list,
    ...{ query, wanted, whole, decisions, isHers, choosable, chosen, choose },
    found: latest?.found,
    addressOf: (path?: string) => withQuery(path ? `/inbox/${path}` : "/inbox", wanted),
    toggle(row: Row) {
      if (chosen.includes(row)) choose(chosen.filter((it) => it !== row));
      else if (choosable.includes(row)) choose([...chosen, row]);
    },
    tidy: () => setList({ ...list, ...merge([], read, true) }),
  };
}

const QueueContext = createContext<ReturnType<typeof useQueueState>>(null!);
export const useQueue = () => use(QueueContext);

export function QueueProvider({ children }: { children: ReactNode }) {
  const queue = useQueueState();
  useCountInTitle(queue.whole?.waiting.mine ?? 0);
  return (
    <QueueContext value={queue}>
      {children}
      <Following of={queue.decisions} addressOf={queue.addressOf} />
    </QueueContext>
  );
}

/** How many she can decide. */
export function InboxCount() {
  const count = useQueue().whole?.waiting.mine;
  return !!count && <span className="count">{count}</span>;
}
