import type {
  Accepted,
  Approved,
  Cancelled,
  Completed,
  LivePush,
  LiveReply,
  LiveRequest,
  NewRun,
  Reasoned,
  Resolved,
  Sameness,
  Undone,
  Welcome,
} from "./generated/live.js";
import { Refused } from "./http.js";
import { parseExactly } from "./json.js";

export type LiveState = "connecting" | "open" | "unauthenticated" | "closed";

export interface LiveOptions {
  /** A function is called for each connection and each heartbeat, so it can renew a token that expires. */
  token?: string | (() => string | Promise<string>);
  /** With cookies, whom the page shows. The connection is `unauthenticated` if they have come to be someone else's. */
  user?: { id: string; tenant: string };
  onState?: (state: LiveState) => void;
  /** For Node before version 22. */
  WebSocket?: typeof WebSocket;
}

interface Subscription<Push> {
  cursor: number;
  after_token: number;
  /** Until the server has confirmed it, whatever arrives for its thread belongs to an earlier one. */
  isConfirmed: boolean;
  onMessage: (message: Push) => void;
  onRefused?: (refusal: Refused) => void;
}

type Pending = { resolve: (reply: LiveReply) => void; reject: (refusal: Refused) => void };

const HEARTBEAT_MS = 25_000;
const LONGEST_WAIT_MS = 5_000;
const LARGEST_BYTES = 10 * 2 ** 20;
const UNAUTHENTICATED = 4401;
const lost = () => new Refused(0, "connection_lost", "The connection was lost before the reply came.");
const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

/** One WebSocket, which reconnects and takes each subscription up at its cursor. */
export class Live<Push extends { action: string } = LivePush> {
  state: LiveState = "connecting";
  #socket?: WebSocket;
  #threads = new Map<string, Subscription<Push>>();
  #pending = new Map<string, Pending>();
  #waiting: (() => void)[] = [];
  #onInbox?: () => void;
  #timer?: ReturnType<typeof setTimeout>;
  #refs = 0;
  #failures = 0;

  constructor(
    private readonly url: string,
    private readonly options: LiveOptions = {},
  ) {
    this.#connect();
  }

  /** Each of the thread's events past `cursor`, once and in order, with tokens. Returns the way to stop. */
  subscribe(
    thread: string,
    onMessage: (message: Push) => void,
    { cursor = 0, onRefused }: { cursor?: number; onRefused?: (refusal: Refused) => void } = {},
  ): () => void {
    if (this.#threads.has(thread)) throw new Error(`This connection already follows the thread ${thread}.`);
    const subscription = { cursor, after_token: 0, isConfirmed: false, onMessage, onRefused };
    this.#threads.set(thread, subscription);
    if (this.state === "open") this.#follow(thread, subscription);
    return () => this.#unfollow(thread, subscription);
  }

  /** Called on each connection, and whenever what waits for this user changes. */
  watchInbox(onChange: () => void): void {
    this.#onInbox = onChange;
    if (this.state === "open") this.#watch();
  }

  /** Sent again after a lost connection, under the same `request_id`. */
  async start(run: NewRun): Promise<Accepted["payload"]> {
    const payload = { ...run, request_id: run.request_id ?? newId() };
    return ((await this.#insist({ action: "start", payload })) as Accepted).payload;
  }

  /** `arguments` has new values for those that the approval calls `editable`. */
  approve(id: string, reason?: string, terms: Omit<Approved, "id" | "reason"> = {}) {
    return this.#move({ action: "approve", payload: { ...terms, id, reason } });
  }

  reject(id: string, reason?: string, terms: Omit<Reasoned, "id" | "reason"> = {}) {
    return this.#move({ action: "reject", payload: { ...terms, id, reason } });
  }

  /** Says that a doubtful call is an effect that was already sent. `effect` is needed only if it shows several. */
  same(id: string, finding: Omit<Sameness, "id"> = {}) {
    return this.#move({ action: "same", payload: { ...finding, id } });
  }

  answer(id: string, value: unknown) {
    return this.#move({ action: "answer", payload: { id, value } });
  }

  /** Give the effect's `attempts`, as you saw it, as `attempt`. A stale one is refused with `stale_attempt`. */
  resolve(id: string, finding: Omit<Resolved, "id">) {
    return this.#move({ action: "resolve", payload: { ...finding, id } });
  }

  cancel(id: string, terms: Omit<Cancelled, "id"> = {}) {
    return this.#move({ action: "cancel", payload: { ...terms, id } });
  }

  /** Sent again after a lost connection, under the same `request_id`, so it counts once. */
  async signal(thread: string, name: string, value?: unknown, { request_id }: { request_id?: string } = {}) {
    await this.#insist({ action: "signal", payload: { thread, name, value, request_id: request_id ?? newId() } });
  }

  /** Sent again after a lost connection, since a repeat is harmless. */
  async complete(completion: Completed) {
    await this.#insist({ action: "complete", payload: completion });
  }

  /** Gives the undo's own run. With the `id` of a plan as `plan`, it does exactly that or nothing. */
  undoRun(id: string, terms: Omit<Undone, "id"> = {}) {
    return this.#move({ action: "undo_run", payload: { ...terms, id } });
  }

  undoEffect(id: string, terms: Omit<Undone, "id"> = {}) {
    return this.#move({ action: "undo_effect", payload: { ...terms, id } });
  }

  /** Takes a stuck undo out of the inbox. */
  async dismiss(id: string, reason?: string) {
    await this.#ask({ action: "dismiss", payload: { id, reason } });
  }

  close(): void {
    this.#drop("closed");
  }

  async #move(request: LiveRequest): Promise<Accepted["payload"]> {
    return ((await this.#ask(request)) as Accepted).payload;
  }

  /** Only for a request that is safe to repeat. */
  async #insist(request: LiveRequest): Promise<LiveReply> {
    for (;;) {
      try {
        return await this.#ask(request);
      } catch (error) {
        if (!(error instanceof Refused && error.code === "connection_lost")) throw error;
      }
    }
  }

  async #ask(request: LiveRequest): Promise<LiveReply> {
    while (this.state === "connecting") await new Promise<void>((resolve) => this.#waiting.push(resolve));
    if (this.state !== "open") throw new Refused(0, this.state, `The connection is ${this.state}.`);
    return this.#send(request);
  }

  #send(request: LiveRequest, onReply?: () => void): Promise<LiveReply> {
    const ref = String(++this.#refs);
    return new Promise((resolve, reject) => {
      const text = JSON.stringify({ ...request, ref });
      // The server would close the connection, and `start` would send it again for ever.
      if (new TextEncoder().encode(text).length > LARGEST_BYTES)
        throw new Refused(413, "too_large", "The message is larger than 10 MB.");
      this.#socket?.send(text);
      this.#pending.set(ref, { resolve: onReply ?? resolve, reject });
    });
  }

  #enter(state: LiveState): void {
    if (state === this.state) return;
    this.state = state;
    this.options.onState?.(state);
    this.#waiting.splice(0).forEach((wake) => wake());
  }

  #connect(): void {
    const address = `${this.url.replace(/^http/, "ws").replace(/\/$/, "")}/v1/ws`;
    const socket = (this.#socket = new (this.options.WebSocket ?? WebSocket)(address));
    this.#after(HEARTBEAT_MS, () => this.#drop("connecting"));
    socket.onopen = () => void this.#greet(socket);
    socket.onmessage = ({ data }) => this.#take(parseExactly(data) as LiveReply | LivePush);
    socket.onerror = () => {};
    socket.onclose = ({ code }) => this.#drop(code === UNAUTHENTICATED ? "unauthenticated" : "connecting");
  }

  /** Also the heartbeat: a page is not told when its network goes away. */
  async #greet(socket: WebSocket): Promise<void> {
    this.#after(HEARTBEAT_MS, () => this.#drop("connecting"));
    try {
      const { token, user } = this.options;
      const payload = { token: typeof token === "function" ? await token() : token };
      if (socket !== this.#socket) return;
      const me = ((await this.#send({ action: "hello", payload })) as Welcome).payload;
      if (user && (user.id !== me.id || user.tenant !== me.tenant))
        throw new Refused(403, "other_user", "Someone else has signed in.");
    } catch (error) {
      const status = error instanceof Refused ? error.status : 0;
      const isAlive = status === 429 && this.state === "open";
      if (socket === this.#socket && !isAlive)
        this.#drop([401, 403, 422].includes(status) ? "unauthenticated" : "connecting");
    }
    if (socket !== this.#socket) return;
    this.#after(HEARTBEAT_MS, () => void this.#greet(socket));
    if (this.state === "open") return;
    this.#threads.forEach((subscription, thread) => this.#follow(thread, subscription));
    if (this.#onInbox) this.#watch();
    this.#failures = 0;
    this.#enter("open");
  }

  #after(milliseconds: number, work: () => void): void {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(work, milliseconds);
  }

  #drop(next: Exclude<LiveState, "open">): void {
    const socket = this.#socket;
    this.#socket = undefined;
    if (socket) socket.onopen = socket.onmessage = socket.onclose = null;
    socket?.close();
    clearTimeout(this.#timer);
    this.#threads.forEach((subscription) => (subscription.isConfirmed = false));
    this.#pending.forEach(({ reject }) => reject(lost()));
    this.#pending.clear();
    const wait = Math.min(250 * 2 ** this.#failures++, LONGEST_WAIT_MS) * (0.5 + Math.random() / 2);
    if (next === "connecting") this.#after(wait, () => this.#connect());
    this.#enter(next);
  }

  #watch(): void {
    this.#send({ action: "watch_inbox" }).catch((refusal) => this.#retryIfPassing(refusal));
  }

  #retryIfPassing({ status }: Refused): boolean {
    if (status === 429 || status >= 500) {
      this.#failures = Infinity;
      this.#drop("connecting");
    }
    return status === 0 || status === 429 || status >= 500;
  }

  #follow(thread: string, subscription: Subscription<Push>): void {
    const { cursor, after_token } = subscription;
    // Not by the promise: several messages can be handled before it is looked at.
    const confirm = () => (subscription.isConfirmed = true);
    this.#send({ action: "subscribe", payload: { thread, cursor, after_token } }, confirm).catch((refusal: Refused) => {
      if (this.#retryIfPassing(refusal) || this.#threads.get(thread) !== subscription) return;
      this.#threads.delete(thread);
      subscription.onRefused?.(refusal);
    });
  }

  #unfollow(thread: string, subscription: Subscription<Push>): void {
    if (this.#threads.get(thread) !== subscription) return;
    this.#threads.delete(thread);
    if (this.state === "open") this.#send({ action: "unsubscribe", payload: { thread } }).catch(() => {});
  }

  #take(message: LiveReply | LivePush): void {
    if (message.action === "inbox_changed") return this.#onInbox?.();
    if ("ref" in message) {
      const pending = this.#pending.get(message.ref ?? "");
      this.#pending.delete(message.ref ?? "");
      if (message.action !== "refused") return pending?.resolve(message);
      return pending?.reject(new Refused(message.payload.status, message.payload.code, message.payload.detail));
    }
    const push = message as Exclude<LivePush, { action: "inbox_changed" }>;
    const subscription = this.#threads.get(push.payload.thread);
    if (!subscription?.isConfirmed) return;
    subscription.cursor = push.payload.seq;
    if (push.action === "token") subscription.after_token = push.payload.number;
    // Its name is free again, and this cursor would mean nothing in the next thread to have it.
    const isDeleted = push.action === "event" && push.payload.kind === "thread.deleted";
    if (isDeleted) this.#unfollow(push.payload.thread, subscription);
    subscription.onMessage(push as { action: string } as Push);
    if (isDeleted) subscription.onRefused?.(new Refused(404, "not_found", "The thread has been deleted."));
  }
}
