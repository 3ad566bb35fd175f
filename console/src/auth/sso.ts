// Single sign-on, as the page sees it. The session's cookie is out of its reach.
import { Refused, type Schemas } from "@counterfoil/client";
import { SERVER } from "./credentials";

export interface Sso {
  /** Where signing in begins, if the server offers it. */
  url: string | null;
  has_cookie: boolean;
}

const HAS_SIGNED_OUT = `counterfoil-signed-out ${SERVER}`;

/** Tells the browser's other tabs that its cookie may have changed. */
export const otherTabs = new BroadcastChannel(`counterfoil ${SERVER}`);

/** Why the sign-in that led to this page was refused. It leaves the address, so that a reload or a copy lacks it. */
export const refusedOnArrival = new URLSearchParams(location.search).get("refused");
if (location.search) history.replaceState(null, "", location.pathname + location.hash);

/** With this header, the server does nothing for anyone else. */
export const expecting = ({ tenant, id }: Schemas["Me"]) => ({
  "Counterfoil-Expected-User": [tenant, id].map(encodeURIComponent).join("/"),
});

async function ask<T>(path: string, options?: RequestInit): Promise<T> {
  const response = await fetch(`${SERVER}/console/sso${path}`, options).catch(() => {
    throw new Refused(0, "unreachable", "The server did not answer.");
  });
  const body = await response.json().catch(() => ({}));
  if (response.ok) return body;
  throw new Refused(response.status, body.code, body.detail ?? `The server answered ${response.status}.`);
}

export const readSso = () => ask<Sso>("");

/** After a sign-out the provider is told to ask who is there, in case it still remembers the last person. */
export function signInAddress(url: string, page: string, isFresh: boolean) {
  return `${url}?${new URLSearchParams({ page, fresh: String(isFresh || HAS_SIGNED_OUT in localStorage) })}`;
}

export const noteSignIn = () => localStorage.removeItem(HAS_SIGNED_OUT);

/** Returns the address at which the provider signs the person out too, if it has one. */
export async function endSession(shown?: Schemas["Me"]) {
  const { url } = await ask<{ url: string | null }>("/sign-out", {
    method: "POST",
    headers: shown && expecting(shown),
  });
  localStorage.setItem(HAS_SIGNED_OUT, "yes");
  otherTabs.postMessage("changed");
  return url;
}
