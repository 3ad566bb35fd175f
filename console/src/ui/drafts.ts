// What a person has typed and not yet sent. It is kept for the tab, under her name, until she signs out.
import { parseExactly } from "@counterfoil/client";
import { useSyncExternalStore } from "react";
import { SERVER } from "../auth/credentials";
import { useSession } from "../session";

const PREFIX = `counterfoil-draft ${SERVER} `;
const drafts = new Map<string, unknown>();
const listeners = new Set<() => void>();

const prefixOf = (person: { tenant: string; id: string }) => PREFIX + JSON.stringify([person.tenant, person.id]);

function read(key: string) {
  if (!drafts.has(key)) drafts.set(key, parseExactly(sessionStorage.getItem(key) ?? "null") ?? undefined);
  return drafts.get(key);
}

function write(key: string, draft: unknown) {
  drafts.set(key, draft);
  sessionStorage.removeItem(key);
  try {
    sessionStorage.setItem(key, JSON.stringify(draft));
  } catch {
    // It is too large for the browser to store, and lasts until a reload.
  }
  listeners.forEach((notify) => notify());
}

const subscribe = (notify: () => void) => (listeners.add(notify), () => listeners.delete(notify));

/** State that outlasts a change of page and a reload. `change` merges into it, or into the draft of another name. */
export function useDraft<T extends object>(name: string, initial: T) {
  const prefix = prefixOf(useSession().me);
  const draft = useSyncExternalStore(subscribe, () => read(prefix + name)) as T | undefined;
  const change = (more: Partial<T>, of = name) =>
    write(prefix + of, { ...initial, ...(read(prefix + of) as T), ...more });
  return [draft ?? initial, change] as const;
}

/** Returns what reads any of her drafts, as it is at that moment. */
export function useDraftReader<T extends object>() {
  const prefix = prefixOf(useSession().me);
  return (name: string) => read(prefix + name) as T | undefined;
}

/** Forgets every draft but those of the person who is signed in, if anyone is. */
export function keepDraftsOf(person?: { tenant: string; id: string }) {
  const isOthers = (key: string) => key.startsWith(PREFIX) && !(person && key.startsWith(prefixOf(person)));
  for (const key of [...Object.keys(sessionStorage), ...drafts.keys()].filter(isOthers)) {
    sessionStorage.removeItem(key);
    drafts.delete(key);
  }
}
