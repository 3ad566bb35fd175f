// The page and its filters are all after the `#`, so a link works under any prefix and reaches no server's log.
import { useEffect, useSyncExternalStore } from "react";

function onChange(notify: () => void) {
  addEventListener("hashchange", notify);
  return () => removeEventListener("hashchange", notify);
}

const useParts = () => useSyncExternalStore(onChange, () => location.hash.slice(1)).split("?");

export function go(to: string, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", `#${to}`);
  dispatchEvent(new HashChangeEvent("hashchange"));
}

export const useAddress = (): [string, typeof go] => [useParts()[0] || "/", go];
export const useSearchText = () => useParts()[1] ?? "";

export function withQuery(path: string, query: Record<string, string | undefined>) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value) as [string, string][]);
  return given.size ? `${path}?${given}` : path;
}

export function useFilters() {
  const [path, text] = useParts();
  const filters: Record<string, string | undefined> = Object.fromEntries(new URLSearchParams(text));
  const change = (more: typeof filters) => go(withQuery(path, { ...filters, ...more }), { replace: true });
  return [filters, change] as const;
}

const tab = { title: "", count: 0 };

function retitle(change: Partial<typeof tab>) {
  const { title, count } = Object.assign(tab, change);
  document.title = `${count ? `(${count}) ` : ""}${title && `${title} · `}Counterfoil`;
}

export function useTitle(title: string) {
  useEffect(() => retitle({ title }), [title]);
}

export function useCountInTitle(count: number) {
  useEffect(() => (retitle({ count }), () => retitle({ count: 0 })), [count]);
}
