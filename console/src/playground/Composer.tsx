import type { Schemas } from "@counterfoil/client";
import { useState } from "react";
import { isLive } from "../runs/actions";
import { useRead } from "../session";
import { useDraft } from "../ui/drafts";
import { shapeOf } from "../ui/form/shape";
import { submitting } from "../ui/parts";
import { inPlainWords, isRefusal } from "../ui/refusals";
import { SchemaForm } from "../ui/SchemaForm";
import { Failure, Loading } from "../ui/states";
import { isRecord } from "../ui/text";
import { Extra, MessageField, Superseding } from "./composerParts";
import type { Run } from "./lastRun";
import { useSending, type Typed } from "./sending";

type Takes = Schemas["GraphInput"];

/** For someone who may run a graph but not read its schemas. */
const UNKNOWN: Takes = { messages: "in_state", input_schema: null, is_partial: false, context_schema: null };

interface Props {
  graph: string;
  thread?: string;
  run?: Run;
  onStarted: (thread: string) => void;
}

export function Composer(props: Props) {
  const { graph } = props;
  const takes = useRead(["input", graph], (api) => api.GET("/v1/graphs/input", { params: { query: { graph } } }), {
    staleTime: "static",
  });
  const isHidden = (takes.error as { status?: number } | null)?.status === 403;
  if (takes.data || isHidden) return <Form {...props} takes={takes.data ?? UNKNOWN} />;
  return takes.error ? <Failure error={takes.error} retry={takes.refetch} /> : <Loading />;
}

const hasRequired = (schema: unknown) => !!shapeOf(schema, schema).required?.length;
const isFilled = (value: unknown) => (isRecord(value) ? Object.keys(value).length > 0 : value !== undefined);

function Form({ graph, thread, run, takes, onStarted }: Props & { takes: Takes }) {
  // A context is not part of a thread's state, so it is sent with every message.
  const [{ context }, changeContext] = useDraft<{ context?: unknown }>(`context ${graph}`, {});
  const [inTheWay, setInTheWay] = useState<Run>();

  const { messages, input_schema: declared, context_schema } = takes;
  // A conversation's state already has what its first message had to bring.
  const schema = declared && (takes.is_partial || (messages && thread)) ? { ...declared, required: [] } : declared;

  const { draft, change, send, isPending, error } = useSending(
    graph,
    thread,
    run,
    ({ text, fields, json, isJson }: Typed) => {
      const said = [{ role: "user", content: text }];
      const chat = messages === "whole_input" ? said : { ...(fields as object), messages: said };
      const given = context_schema && isFilled(context) ? (context as Record<string, unknown>) : undefined;
      return { input: isJson ? json : messages ? chat : fields, context: given };
    },
  );

  function start(after: Run | undefined, supersede: boolean) {
    setInTheWay(undefined);
    send({ last_run: after?.id, supersede }, { onSuccess: (made) => onStarted(made.thread) });
  }

  const isEmpty = !draft.text && !isFilled(draft.fields) && draft.json === undefined;
  const fields = schema && (
    <SchemaForm label="Input" schema={schema} value={draft.fields} onChange={(fields) => change({ fields })} />
  );
  return (
    <>
      <form
        className="composer card stack"
        onSubmit={submitting(() => (run && isLive(run) ? setInTheWay(run) : start(run, false)))}
      >
        {draft.isJson ? (
          <SchemaForm
            label="The graph's input"
            schema={undefined}
            value={draft.json}
            onChange={(json) => change({ json })}
          />
        ) : messages ? (
          <>
            <MessageField text={draft.text} isSending={isPending} onChange={(text) => change({ text })} />
            {fields && (
              <Extra title="More input" isOpen={(!thread && hasRequired(declared)) || undefined}>
                {fields}
              </Extra>
            )}
          </>
        ) : (
          fields
        )}
        {context_schema && (
          <Extra title="Settings" isOpen={(!thread && hasRequired(context_schema)) || undefined}>
            <SchemaForm
              label="Context"
              schema={context_schema}
              value={context}
              onChange={(it) => changeContext({ context: it })}
            />
          </Extra>
        )}
        {isRefusal(error) ? (
          <Failure error={new Error(`It was not sent. ${inPlainWords(error!)}`)} />
        ) : (
          draft.unconfirmed &&
          !isPending && (
            <p className="notice warn" role="alert">
              No reply came, so this may or may not have been sent. Send it again as it is: it cannot be sent twice.
            </p>
          )
        )}
        <div className="line">
          <label className="check">
            <input type="checkbox" checked={!!draft.isJson} onChange={(it) => change({ isJson: it.target.checked })} />
            Input as JSON
          </label>
          <div className="buttons">
            {draft.sent && isEmpty && (!messages || run?.status === "failed" || run?.status === "cancelled") && (
              <button type="button" onClick={() => change({ ...draft.sent })}>
                Fill in as last time
              </button>
            )}
            <button
              className="primary"
              disabled={isPending}
              onClick={(event) => event.detail > 1 && event.preventDefault()}
            >
              Send
            </button>
          </div>
        </div>
      </form>
      {inTheWay && (
        <Superseding
          run={run?.id === inTheWay.id ? run : inTheWay}
          onClose={() => setInTheWay(undefined)}
          onConfirm={() => start(inTheWay, true)}
        />
      )}
    </>
  );
}
