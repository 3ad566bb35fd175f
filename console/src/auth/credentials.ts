// Where the key is kept. All tabs share one session id, and a stored key counts only under the id that it was stored
// with. Signing out removes the id, so it also reaches tabs that are asleep, or closed and later restored.
export const SERVER = new URL("..", location.href).href.replace(/\/$/, "");

const KEY = `counterfoil-key ${SERVER}`;
const SESSION = `counterfoil-session ${SERVER}`;
const CHANGED = "counterfoil-key-changed";
const STORAGES = [sessionStorage, localStorage];

function isCurrent(stored: string | null): stored is string {
  const session = localStorage.getItem(SESSION);
  return !!session && !!stored?.startsWith(`${session} `);
}

function forgetEnded() {
  for (const storage of STORAGES) if (!isCurrent(storage.getItem(KEY))) storage.removeItem(KEY);
}

forgetEnded();
/** This tab's entry, which is "SESSION KEY". The tab keeps it when someone else signs in on another. */
let entry = sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export const currentKey = () => (isCurrent(entry) ? entry.slice(entry.indexOf(" ") + 1) : undefined);

/** Calls `onChange` whenever `currentKey` may have changed. Returns the way to stop. */
export function watchKey(onChange: () => void) {
  const listening = new AbortController();
  // A page that comes back from the back-forward cache has missed the storage events.
  for (const event of [CHANGED, "storage", "pageshow"])
    addEventListener(event, () => (forgetEnded(), onChange()), { signal: listening.signal });
  return () => listening.abort();
}

export function keepKey(key: string, isRemembered: boolean) {
  const session = localStorage.getItem(SESSION) ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  localStorage.setItem(SESSION, session);
  entry = `${session} ${key}`;
  STORAGES.forEach((it) => it.removeItem(KEY));
  (isRemembered ? localStorage : sessionStorage).setItem(KEY, entry);
  dispatchEvent(new Event(CHANGED));
}

/** Forgets this tab's key, wherever it is stored. */
export function forgetKey() {
  for (const storage of STORAGES) if (storage.getItem(KEY) === entry) storage.removeItem(KEY);
  entry = null;
  dispatchEvent(new Event(CHANGED));
}

/** Forgets the key of every tab. */
export function forgetKeys() {
  localStorage.removeItem(SESSION);
  dispatchEvent(new Event(CHANGED));
}
