import { Live, Refused, connect, type LiveState, type Schemas } from "@counterfoil/client";
import { useMutation, useQuery, useQueryClient } from "@tanstack/react-query";
import { Activity, useEffect, useLayoutEffect, useMemo, useState, useSyncExternalStore, type ReactNode } from "react";
import { useAddress } from "../address";
import { SessionContext, useRefresh } from "../session";
import { keepDraftsOf } from "../ui/drafts";
import { Failure, Loading } from "../ui/states";
import { SERVER, currentKey, forgetKey, forgetKeys, watchKey } from "./credentials";
import { leaveOthersPlace, useOwnPlace } from "./place";
import { BACK_AGAIN, BackAgain, SignIn } from "./SignIn";
import { endSession, expecting, noteSignIn, otherTabs, readSso, refusedOnArrival, type Sso } from "./sso";

type Me = Schemas["Me"];

const RECONNECT_MS = 3000;
const nameOf = (me: Me) => JSON.stringify([me.tenant, me.id]);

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
  useLayoutEffect(
    () => queries.removeQueries({ predicate: ({ queryKey }) => queryKey[0] !== "me" }),
    [queries, token, person],
  );
  useLayoutEffect(() => {
    if (data && !isExpired) (leaveOthersPlace(person), keepDraftsOf(data.me));
  }, [data, isExpired, person]);
  useEffect(() => {
    if (data?.me) setLastRefusal(null);
    if (data?.me && data.sso.has_cookie && !token) noteSignIn();
    if (data?.refusal?.status === 401 && token) (setLastRefusal(`key:${data.refusal.code}`), forgetKey());
  }, [data, token]);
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

interface ConnectedProps {
  me: Me;
  token?: string;
  sso: Sso;
  /** Asks the server again who is signed in. */
  recheck: () => Promise<unknown>;
  children: ReactNode;
}

function Connected({ me, token, sso, recheck, children }: ConnectedProps) {
  const [user] = useState(me);
  const api = useMemo(() => {
    const made = connect(SERVER, token);
    made.use({
      onRequest: ({ request }) => Object.entries(expecting(user)).forEach((it) => request.headers.set(...it)),
      onResponse: async ({ response }) => {
        const isOthers = response.status === 403 && (await response.clone().text()).includes('"other_user"');
        if (response.status === 401 || isOthers) void recheck();
      },
    });
    return made;
  }, [token, user, recheck]);
  const { live, state } = useLive(user, token, recheck);
  useOwnPlace(nameOf(me));

  const leaving = useMutation({
    async mutationFn() {
      forgetKeys();
      // A key's tab ends the browser's session too, or it would go on as whoever that belongs to.
      const hasSession = sso.url && (!token || (await readSso()).has_cookie);
      const url = hasSession && (await endSession(token ? undefined : me));
      if (url) location.assign(url);
      await queries.invalidateQueries({ queryKey: ["me"] });
    },
    onError: () => void recheck(),
  });
  const queries = useQueryClient();
  const signOut = token || sso.has_cookie ? () => void (leaving.isPending || leaving.mutate()) : undefined;

  return (
    live && (
      <SessionContext value={{ api, live, state, me, signOut }}>
        <Failure error={leaving.error && new Error(`You are still signed in. ${leaving.error.message}`)} />
        {children}
      </SessionContext>
    )
  );
}

function useLive(user: Me, token: string | undefined, recheck: () => unknown) {
  const [state, onState] = useState<LiveState>("connecting");
  const [live, setLive] = useState<Live>();
  const [attempt, setAttempt] = useState(0);
  const refresh = useRefresh();
  useEffect(() => {
    const opened = new Live(SERVER, { token, user, onState });
    opened.watchInbox(refresh);
    setLive(opened);
    onState(opened.state);
    return () => opened.close();
  }, [token, user, refresh, attempt]);
  useEffect(() => {
    if (state !== "unauthenticated") return;
    recheck();
    if (token) return;
    // A connection keeps the cookie that it was opened with, and the browser may have a newer one.
    const timer = setTimeout(() => setAttempt((count) => count + 1), RECONNECT_MS);
    return () => clearTimeout(timer);
  }, [state, token, recheck]);
  return { live, state };
}
