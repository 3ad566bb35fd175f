import { Refused, connect } from "@counterfoil/client";
import { useMutation } from "@tanstack/react-query";
import { useEffect, useRef, type ReactNode, type SubmitEvent } from "react";
import { useTitle } from "../address";
import { Failure } from "../ui/states";
import { SERVER, keepKey } from "./credentials";
import { signInAddress } from "./sso";

/** Where a tab lands that was opened only to renew another tab's session. */
export const BACK_AGAIN = "/signed-in";

const ASK = "Ask whoever looks after this console.";
const REFUSALS = new Map(
  Object.entries({
    bad_state: "That sign-in took too long, was already used, or was begun in another browser. Please sign in again.",
    bad_code: "That sign-in is no longer valid. Please sign in again.",
    bad_token: `The answer from your company’s sign-in could not be trusted, so you are not signed in. ${ASK}`,
    provider_denied: "The sign-in was cancelled, or your company does not allow your account to use this console.",
    provider_unavailable: "Your company’s sign-in is not answering. Please try again in a few minutes.",
    provider_misconfigured: `Sign-in is not set up correctly here. ${ASK}`,
    unavailable: "This console cannot sign anyone in just now. Please try again in a few minutes.",
    no_user: `Your company’s sign-in did not say who you are. ${ASK}`,
    unverified_email: "Your email address has not been verified. Verify it with your company’s sign-in, and try again.",
    no_tenant: `Your account does not belong to one organisation here. ${ASK}`,
    no_access: `Your account has not been given access. ${ASK}`,
    "key:key_expired": "Your key has expired. Ask for a new one.",
    "key:unauthenticated": "Your key or token is no longer accepted.",
  }),
);
const ENDINGS = new Map([
  ["session_expired", "Your session has expired. Sign in to carry on."],
  ["signed_out", "You have been signed out."],
]);
// After these the provider has to ask who is there, or it would offer the same account for ever.
const NEEDS_ASKING = ["signed_out", "provider_denied", "no_user", "unverified_email", "no_tenant", "no_access"];

interface SignInProps {
  url: string | null;
  /** The code of the last refusal. */
  refused?: string;
  /** This tab has hidden work, so signing in has to happen in another. */
  hasWork: boolean;
}

export function SignIn({ url, refused = "", hasWork }: SignInProps) {
  useTitle("Sign in");
  const refusal = REFUSALS.get(refused);
  function begin(url: string) {
    const address = signInAddress(url, hasWork ? BACK_AGAIN : location.hash.slice(1), NEEDS_ASKING.includes(refused));
    if (hasWork) open(address, "counterfoil-sign-in");
    else location.assign(address);
  }
  return (
    <Card isOnTop={hasWork}>
      {refusal && <Failure error={new Error(refusal)} />}
      {ENDINGS.has(refused) && (
        <p className="notice" role="status">
          {ENDINGS.get(refused)} {hasWork && "That opens a new tab, and what you typed stays in this one."}
        </p>
      )}
      {url ? (
        <>
          <button className="primary" autoFocus onClick={() => begin(url)}>
            Sign in
          </button>
          <details>
            <summary className="quiet">Use an API key instead</summary>
            <KeyForm />
          </details>
        </>
      ) : (
        <KeyForm isOnlyWay />
      )}
    </Card>
  );
}

function KeyForm({ isOnlyWay = false }) {
  // A key is kept only once the server has accepted it.
  const check = useMutation({
    async mutationFn(form: FormData) {
      const key = String(form.get("key")).trim();
      const api = connect(SERVER, key);
      await api.data(api.GET("/v1/me"));
      keepKey(key, form.has("remember"));
    },
    gcTime: 0,
  });
  function submit(event: SubmitEvent<HTMLFormElement>) {
    event.preventDefault();
    const field = event.currentTarget.elements.namedItem("key") as HTMLInputElement;
    check.mutate(new FormData(event.currentTarget), { onError: () => (field.focus(), field.select()) });
  }
  const isRefused = check.error instanceof Refused && [401, 403].includes(check.error.status);
  return (
    <form className="stack" onSubmit={submit}>
      <label>
        API key or token
        <input
          name="key"
          type="password"
          required
          autoFocus={isOnlyWay}
          pattern=" *[!-~][ -~]*"
          autoComplete="current-password"
        />
      </label>
      <label className="check">
        <input name="remember" type="checkbox" /> Stay signed in on this device
      </label>
      <Failure error={isRefused ? new Error(`That was not accepted. ${check.error?.message}`) : check.error} />
      <button className={isOnlyWay ? "primary" : undefined}>{isOnlyWay ? "Sign in" : "Use this key"}</button>
      <p className="quiet">
        An operator makes a key with <code>counterfoil keys create</code>.
      </p>
    </form>
  );
}

export function BackAgain() {
  useTitle("Signed in");
  useEffect(() => close(), []); // Not every browser allows it.
  return (
    <Card>
      <p role="status">
        You are signed in. Close this tab to carry on where you were, or <a href="#/inbox">open the inbox</a>.
      </p>
    </Card>
  );
}

/** `isOnTop` makes it a modal dialog. Nothing else can be used while a hidden page has one of its own open. */
function Card({ isOnTop = false, children }: { isOnTop?: boolean; children: ReactNode }) {
  const dialog = useRef<HTMLDialogElement>(null);
  const show = () => dialog.current?.showModal();
  useEffect(show, [isOnTop]);
  const content = (
    <div className="stack">
      <h1 className="brand">
        <img src="icon.svg" alt="" /> Counterfoil
      </h1>
      {children}
    </div>
  );
  return (
    <main className="alone sign-in">
      {isOnTop ? (
        <dialog ref={dialog} className="card" aria-label="Sign in again" onClose={show}>
          {content}
        </dialog>
      ) : (
        <div className="card">{content}</div>
      )}
    </main>
  );
}
