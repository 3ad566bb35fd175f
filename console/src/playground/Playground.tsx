import type { Messages, Schemas } from "@counterfoil/client";
import { useMutation } from "@tanstack/react-query";
import { useEffect, useRef, useState } from "react";
import { useFilters, useTitle } from "../address";
import { ApprovalCard } from "../cards/ApprovalCard";
import { EffectCard } from "../cards/EffectCard";
import { QuestionCard } from "../cards/QuestionCard";
import { CancelRun, isLive } from "../runs/actions";
import { Waits, isUnattended } from "../runs/Waits";
import { byId, useRead, useRefresh, useSession, useThread } from "../session";
import { JsonField, RunLink, Status, jsonIn } from "../ui/parts";
import { Empty, Failure, Loaded, Loading } from "../ui/states";
import { Brief, Exact, Text, Value, isRecord } from "../ui/text";

interface Message {
  type: string;
  name?: string;
  content: string | (string | { text?: string })[];
  tool_calls?: { name: string; args: unknown }[];
}

const textOf = ({ content }: Message) =>
  typeof content === "string" ? content : content.map((it) => (typeof it === "string" ? it : (it.text ?? ""))).join("");

function messagesIn(state: unknown): Message[] | undefined {
  const found = isRecord(state) ? state.messages : undefined;
  const isMessage = (it: unknown) => isRecord(it) && typeof it.type === "string" && it.content != null;
  return Array.isArray(found) && found.every(isMessage) ? found : undefined;
}

export function Playground() {
  useTitle("Playground");
  const [{ graph, thread }, change] = useFilters();
  const graphs = useRead(["graphs"], (api) => api.GET("/v1/graphs"));
  return (
    <div className="stack narrow playground">
      <header className="heading">
        <h1>Playground</h1>
        <div className="buttons">
          <select aria-label="Graph" value={graph} onChange={(it) => change({ graph: it.target.value, thread: "" })}>
            {graphs.data?.map(({ name }) => (
              <option key={name}>{name}</option>
            ))}
          </select>
          <button disabled={!thread} onClick={() => change({ thread: "" })}>
            New thread
          </button>
        </div>
      </header>
      <Loaded query={graphs}>
        {([first]) => (
          <>
            {thread ? (
              <Conversation key={thread} thread={thread} />
            ) : (
              <Empty title="Say something to begin">These are real runs: their effects are really sent.</Empty>
            )}
            <Composer graph={graph ?? first.name} thread={thread} onStarted={(name) => change({ thread: name })} />
          </>
        )}
      </Loaded>
    </div>
  );
}

function Conversation({ thread }: { thread: string }) {
  const refresh = useRefresh();
  const [drafts, setDrafts] = useState<Record<string, string>>({});
  const [report, setReport] = useState<Messages.NoteReport | { value: unknown }>();
  const [held, setHeld] = useState<Record<string, string | undefined>>({});
  const latest = useRead(["latest", thread], (api) => api.GET("/v1/runs", { params: { query: { thread, limit: 1 } } }));
  const id = latest.data?.items[0]?.id;
  const { data: fresh, error } = useRead(["run", id], (api) => api.GET("/v1/runs/{id}", byId(id!)), { enabled: !!id });
  // A new run has no state until it has begun, and the conversation so far should stay on show.
  const kept = useRef<{ run?: Schemas["Run"]; state?: unknown }>({}).current;
  const run = (kept.run = fresh ?? kept.run);
  const state = (kept.state = run?.output ?? kept.state);

  useThread(thread, 0, (message) => {
    if (message.action === "token") {
      const { message: reply, text } = message.payload;
      return setDrafts((before) => ({ ...before, [reply]: (before[reply] ?? "") + text }));
    }
    if (message.action.startsWith("progress.")) return setReport(message.payload as Messages.NoteReport);
    // A reply that a crash cut short is written again.
    if (message.action === "run" && message.payload.status === "running") (setDrafts({}), setReport(undefined));
    refresh();
  });

  const messages = messagesIn(state);
  const isMoving = run?.status === "queued" || run?.status === "running";
  const turn = messages?.slice(messages.findLastIndex((it) => it.type === "human") + 1).map(textOf) ?? [];
  const unsaved = Object.entries(drafts).filter(([, text]) => isMoving && !turn.some((it) => it.startsWith(text)));
  const end = useRef<HTMLDivElement>(null);
  useEffect(() => void end.current?.scrollIntoView({ block: "nearest" }), [messages?.length, run?.status, drafts]);

  if (latest.data?.items.length === 0) return <Empty title="There is no such thread" />;
  if (!run) return latest.error || error ? <Failure error={latest.error ?? error} retry={refresh} /> : <Loading />;
  const approvals = new Set([
    ...run.approvals.map((it) => it.id),
    ...Object.keys(held).filter((it) => held[it] === run.id),
  ]);
  return (
    <>
      <div className="chat" role="log" aria-label="Conversation" aria-busy={isMoving}>
        {messages?.map((it, at) => (
          <Bubble key={at} of={it} />
        ))}
        {!messages && state != null && (
          <div className="card">
            <Value of={state} />
          </div>
        )}
        {unsaved.map(([reply, text]) => (
          <div key={reply} className="bubble ai draft">
            <Text>{text}</Text>
          </div>
        ))}
      </div>
      {[...approvals].map((it) => (
        <ApprovalCard
          key={it}
          id={it}
          isInline
          onHold={(isHeld) => setHeld((before) => ({ ...before, [it]: isHeld ? run.id : undefined }))}
        />
      ))}
      {run.questions.map((it) => (
        <QuestionCard key={it.id} id={it.id} />
      ))}
      {run.effects.map((it) => it.status === "unknown" && <EffectCard key={it.id} id={it.id} />)}
      <Waits of={run.waits.filter(isUnattended)} />
      {run.error && <Failure error={new Error(run.error.message)} />}
      <div className="buttons ending" ref={end}>
        <Status of={run.status} />
        <span className="quiet">
          Run <RunLink id={run.id} />
        </span>
        {isMoving && report && <Brief of={report.value} />}
        {isLive(run) && <CancelRun id={run.id} />}
      </div>
    </>
  );
}

function Bubble({ of }: { of: Message }) {
  const text = textOf(of);
  if (of.type === "tool")
    return (
      <details className="aside">
        <summary>
          Result of <Exact>{of.name ?? "a tool"}</Exact>
        </summary>
        <Exact>{text}</Exact>
      </details>
    );
  return (
    <>
      {text && (
        <div className={of.type === "human" ? "bubble human" : "bubble ai"}>
          <Text>{text}</Text>
        </div>
      )}
      {of.tool_calls?.map((call, at) => (
        <div key={at} className="aside call">
          <Exact>{call.name}</Exact> <Brief of={call.args} />
        </div>
      ))}
    </>
  );
}

function Composer({ graph, thread, onStarted }: { graph: string; thread?: string; onStarted: (name: string) => void }) {
  const { live } = useSession();
  const [isJson, setJson] = useState(false);
  const send = useMutation({
    mutationFn: async (form: HTMLFormElement) => {
      const content = new FormData(form).get("input");
      const input = isJson ? jsonIn(content) : { messages: [{ role: "user", content }] };
      onStarted((await live.start({ graph, thread, input })).thread);
      form.querySelector("textarea")!.value = "";
    },
  });
  return (
    <form
      className="composer card stack"
      onSubmit={(event) => (event.preventDefault(), send.mutate(event.currentTarget))}
    >
      <Failure error={send.error} />
      {isJson ? (
        <JsonField label="The graph's input, as JSON" name="input" required />
      ) : (
        <textarea
          name="input"
          aria-label="Message"
          placeholder="Write a message. Enter sends it."
          rows={2}
          required
          onKeyDown={(event) => {
            if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing) return;
            event.preventDefault();
            if (!send.isPending) event.currentTarget.form?.requestSubmit();
          }}
        />
      )}
      <div className="line">
        <label className="check">
          <input type="checkbox" checked={isJson} onChange={(event) => setJson(event.target.checked)} /> Input as JSON
        </label>
        <button className="primary" disabled={send.isPending}>
          Send
        </button>
      </div>
    </form>
  );
}
