import { Live, Refused, connect, type LiveState, type Schemas } from "@counterfoil/client";
import { useQuery, useQueryClient } from "@tanstack/react-query";
import { useEffect, useLayoutEffect, useMemo, useState, useSyncExternalStore, type ReactNode } from "react";
import { useTitle } from "../address";
import { SERVER, currentKey, signIn, signOut, watchKey } from "./credentials";
import { SessionContext, useRefresh, type Api } from "../session";
import { Failure, Loading } from "../ui/states";

export function SignedIn({ children }: { children: ReactNode }) {
  const token = useSyncExternalStore(watchKey, currentKey);
  const api = useMemo(() => connect(SERVER, token), [token]);
  const queries = useQueryClient();
  const me = useQuery({ queryKey: ["me", token], queryFn: () => api.data(api.GET("/v1/me")) });
  // What was read with one key is never shown under another.
  useLayoutEffect(
    () => queries.removeQueries({ predicate: ({ queryKey }) => queryKey[0] !== "me" || queryKey[1] !== token }),
    [queries, token],
  );

  if (me.error instanceof Refused && [401, 403].includes(me.error.status))
    return <SignIn refusal={token ? me.error : null} onKey={(...given) => (signIn(...given), void me.refetch())} />;
  if (!me.data)
    return <main className="alone">{me.error ? <Failure error={me.error} retry={me.refetch} /> : <Loading />}</main>;
  return (
    <Connected
      key={token}
      {...{ api, token }}
      signOut={token ? signOut : undefined}
      me={me.data}
      onLockedOut={me.refetch}
    >
      {children}
    </Connected>
  );
}

interface ConnectedProps {
  api: Api;
  me: Schemas["Me"];
  token?: string;
  signOut?: () => void;
  onLockedOut: () => unknown;
  children: ReactNode;
}

function Connected({ api, me, token, signOut, onLockedOut, children }: ConnectedProps) {
  const [state, onState] = useState<LiveState>("connecting");
  const [live, setLive] = useState<Live>();
  const refresh = useRefresh();
  useEffect(() => {
    const opened = new Live(SERVER, { token, onState });
    opened.watchInbox(refresh);
    setLive(opened);
    return () => opened.close();
  }, [token, refresh]);
  useEffect(() => void (state === "unauthenticated" && onLockedOut()), [state, onLockedOut]);
  return live && <SessionContext value={{ api, live, state, me, signOut }}>{children}</SessionContext>;
}

function SignIn({ refusal, onKey }: { refusal: Error | null; onKey: (key: string, isRemembered: boolean) => void }) {
  useTitle("Sign in");
  return (
    <main className="alone">
      <form className="card stack" action={(form) => onKey(String(form.get("key")).trim(), form.has("remember"))}>
        <h1 className="brand">
          <img src="icon.svg" alt="" /> Counterfoil
        </h1>
        <label>
          API key or token
          <input name="key" type="password" required autoFocus pattern="[ -~]+" autoComplete="current-password" />
        </label>
        <label className="check">
          <input name="remember" type="checkbox" /> Stay signed in on this device
        </label>
        {refusal && <Failure error={new Error(`That was not accepted. ${refusal.message}`)} />}
        <button className="primary">Sign in</button>
        <p className="quiet">
          An operator makes a key with <code>counterfoil keys create</code>.
        </p>
      </form>
    </main>
  );
}
