import { Live, connect, type LiveState, type Schemas } from "@counterfoil/client";
import { useMutation } from "@tanstack/react-query";
import { useEffect, useMemo, useRef, useState, type ReactNode } from "react";
import { SessionContext, useRefresh } from "../session";
import { Failure } from "../ui/states";
import { SERVER, forgetKeys } from "./credentials";
import { nameOf, useOwnPlace } from "./place";
import { endSession, expecting, type Sso } from "./sso";

type Me = Schemas["Me"];

const RECONNECT_MS = 3000;

interface ConnectedProps {
  me: Me;
  token?: string;
  sso: Sso;
  /** Asks the server again who is signed in. */
  recheck: () => Promise<unknown>;
  children: ReactNode;
}

/** Gives the pages their client and connection, which act only for `me`. */
export function Connected({ me, token, sso, recheck, children }: ConnectedProps) {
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

  const isLeaving = useRef(false);
  const leaving = useMutation({
    async mutationFn() {
      // A key's tab ends the browser's session too, or it would go on as whoever that belongs to.
      const url = sso.url && (await endSession(token ? undefined : me).finally(forgetKeys));
      if (url) return location.assign(url);
      if (token) forgetKeys();
      else await recheck();
    },
    onError: () => void ((isLeaving.current = false), recheck()),
  });
  function leave() {
    if (!isLeaving.current) leaving.mutate();
    isLeaving.current = true;
  }
  const signOut = token || sso.has_cookie ? leave : undefined;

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
