// A tab's address belongs to whoever went there, so the next person begins at the inbox. A link that was opened
// while nobody was signed in belongs to nobody, and stays.
import type { Schemas } from "@counterfoil/client";
import { useEffect } from "react";
import { go } from "../address";
import { SERVER } from "./credentials";

const PLACE = `counterfoil-place ${SERVER}`;

export const nameOf = (me: Schemas["Me"]) => JSON.stringify([me.tenant, me.id]);

export function useOwnPlace(person: string) {
  useEffect(() => {
    const note = () => sessionStorage.setItem(PLACE, JSON.stringify({ person, address: location.hash }));
    note();
    addEventListener("hashchange", note);
    return () => removeEventListener("hashchange", note);
  }, [person]);
}

export function leaveOthersPlace(present: string | undefined) {
  const last = JSON.parse(sessionStorage.getItem(PLACE) ?? "null");
  if (!last || last.person === present) return;
  if (last.address === location.hash) go("/", { replace: true });
  sessionStorage.removeItem(PLACE);
}
