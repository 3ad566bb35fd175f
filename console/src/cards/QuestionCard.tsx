import { useState } from "react";
import { byId, useMove, useRead } from "../session";
import { JsonField, RunLink, When, jsonIn, submitting } from "../ui/parts";
import { Failure, Loaded } from "../ui/states";
import { Exact, Text, Value, isRecord } from "../ui/text";
import { Cheque } from "./Cheque";

export function QuestionCard({ id }: { id: string }) {
  const query = useRead(["question", id], (api) => api.GET("/v1/questions/{id}", byId(id)));
  const pending = useRead(["pending", id], (api) => api.GET("/v1/questions", { params: { query: { id_prefix: id } } }));
  const answer = useMove((api, value: unknown) =>
    api.POST("/v1/questions/{id}/answer", { ...byId(id), body: { value } }),
  );
  const isOver = pending.data?.items.length === 0;
  return (
    <Loaded query={query}>
      {(it) => (
        <Cheque
          label={`Question from ${it.node}`}
          stub={{
            Asked: <When at={it.created_at} />,
            Thread: <Text>{it.thread}</Text>,
            Run: <RunLink id={it.run_id} />,
          }}
        >
          <h2>
            A question from <Exact>{it.node}</Exact>
          </h2>
          <section className="arguments" aria-label="The question">
            {typeof it.value === "string" ? <Text>{it.value}</Text> : <Value of={it.value} />}
          </section>
          <Failure error={answer.error} />
          {!isOver && answer.isSuccess && !pending.isFetching && (
            <p className="notice warn">The graph did not take that answer, and asks again.</p>
          )}
          <div role="status">{isOver && <p className="notice good">This question is no longer open.</p>}</div>
          {!isOver && (
            <Answer value={it.value} schema={it.response_schema} give={answer.mutate} isBusy={answer.isPending} />
          )}
        </Cheque>
      )}
    </Loaded>
  );
}

interface AnswerProps {
  value: unknown;
  schema: Record<string, unknown> | null;
  give: (value: unknown) => void;
  isBusy: boolean;
}

/** The answers that can be given with one press, such as those to LangChain's approval middleware. */
function choicesFor({ value, schema }: AnswerProps): [string, unknown][] {
  const calls = isRecord(value) && Array.isArray(value.action_requests) ? value.action_requests : undefined;
  const decided = (type: string) => ({ decisions: calls?.map(() => ({ type })) });
  if (calls) return Object.entries({ Approve: decided("approve"), Reject: decided("reject") });
  if (schema?.type === "boolean") return Object.entries({ Yes: true, No: false });
  return Array.isArray(schema?.enum) ? schema.enum.map((it) => [String(it), it]) : [];
}

function Answer(props: AnswerProps) {
  const { schema, give, isBusy } = props;
  const [isJson, setJson] = useState(!!schema && schema.type !== "string");
  const choices = choicesFor(props);
  if (choices.length)
    return (
      <div className="buttons">
        {choices.map(([label, value]) => (
          <button key={label} disabled={isBusy} onClick={() => give(value)}>
            <Text>{label}</Text>
          </button>
        ))}
      </div>
    );
  return (
    <form className="stack" onSubmit={submitting((form) => give(isJson ? jsonIn(form.get("it")) : form.get("it")))}>
      {schema && (
        <details>
          <summary>What the answer has to fit</summary>
          <Value of={schema} />
        </details>
      )}
      {isJson ? (
        <JsonField label="Answer" name="it" />
      ) : (
        <label>
          Answer
          <textarea name="it" rows={2} />
        </label>
      )}
      <div className="buttons">
        <button className="primary" disabled={isBusy}>
          Send the answer
        </button>
        <label className="check">
          <input type="checkbox" checked={isJson} onChange={(event) => setJson(event.target.checked)} /> As JSON
        </label>
      </div>
    </form>
  );
}
