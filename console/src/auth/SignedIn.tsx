import { Refused, connect, type Schemas } from "@counterfoil/client";
import { QueryObserver, useQuery, useQueryClient, type QueryFilters } from "@tanstack/react-query";
import { Activity, useEffect, useLayoutEffect, useState, useSyncExternalStore, type ReactNode } from "react";
import { useAddress } from "../address";
import { keepDraftsOf } from "../ui/drafts";
import { Failure, Loading } from "../ui/states";
import { Connected } from "./Connected";
import { SERVER, currentKey, forgetKey, watchKey } from "./credentials";
import { leaveOthersPlace, nameOf } from "./place";
import { BACK_AGAIN, BackAgain, SignIn } from "./SignIn";
import { noteSignIn, otherTabs, readSso, refusedOnArrival, type Sso } from "./sso";

type Me = Schemas["Me"];

const NOT_ME: QueryFilters = { predicate: ({ queryKey }) => queryKey[0] !== "me" };

async function identify(token?: string): Promise<{ sso: Sso; me?: Me; refusal?: Refused }> {
  const api = connect(SERVER, token);
  const answer = api.data(api.GET("/v1/me")).catch((error) => {
    if (error instanceof Refused && [401, 403].includes(error.status)) return error;
    throw error;
  });
  const [sso, found] = await Promise.all([readSso(), answer]);
  return found instanceof Refused ? { sso, refusal: found } : { sso, me: found };
}

export function SignedIn({ children }: { children: ReactNode }) {
  const token = useSyncExternalStore(watchKey, currentKey);
  const queries = useQueryClient();
  const { data, error, refetch } = useQuery({ queryKey: ["me", token], queryFn: () => identify(token), gcTime: 0 });
  const [address] = useAddress();
  const [lastRefusal, setLastRefusal] = useState(refusedOnArrival);

  // An expired session's page is hidden and kept, so that what was typed is there when the same person is back.
  const isExpired = data?.refusal?.code === "session_expired";
  const [last, setLast] = useState<Me>();
  const me = data?.me ?? (isExpired ? last : undefined);
  if (me !== last) setLast(me);
  const person = me && nameOf(me);

  // What was read by one person is never shown to another.
  useLayoutEffect(() => queries.removeQueries(NOT_ME), [queries, token, person]);
  useLayoutEffect(() => {
    if (data && !isExpired) (leaveOthersPlace(person), keepDraftsOf(data.me));
  }, [data, isExpired, person]);
  useEffect(() => {
    if (data?.me) setLastRefusal(null);
    if (data?.me && data.sso.has_cookie && !token) noteSignIn();
    if (data?.refusal?.status === 401 && token) (setLastRefusal(`key:${data.refusal.code}`), forgetKey());
  }, [data, token]);
  useEffect(() => {
    if (!isExpired) return;
    // A hidden page watches nothing. If what it read left the cache, it would load anew and lose its forms.
    const stops = queries
      .getQueryCache()
      .findAll(NOT_ME)
      .map(({ options, queryKey }) => new QueryObserver(queries, { ...options, queryKey, enabled: false }))
      .map((observer) => observer.subscribe(() => {}));
    return () => stops.forEach((stop) => stop());
  }, [queries, isExpired]);
  useEffect(() => {
    otherTabs.onmessage = () => void refetch();
    otherTabs.postMessage("opened");
    return () => void (otherTabs.onmessage = null);
  }, [refetch]);

  if (!data) return <main className="alone">{error ? <Failure {...{ error }} retry={refetch} /> : <Loading />}</main>;
  if (data.me && address === BACK_AGAIN) return <BackAgain />;
  return (
    <>
      {!data.me && <SignIn url={data.sso.url} refused={lastRefusal ?? data.refusal?.code} hasWork={!!me} />}
      {me && (
        <Activity key={`${token} ${person}`} mode={data.me ? "visible" : "hidden"}>
          <Connected {...{ me, token }} sso={data.sso} recheck={refetch}>
            {children}
          </Connected>
        </Activity>
      )}
    </>
  );
}
