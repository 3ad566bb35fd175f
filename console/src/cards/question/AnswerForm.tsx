import { useId, useState } from "react";
import { useDraft } from "../../ui/drafts";
import { isBlank, wordsFor } from "../../ui/form/Input";
import { shapeOf } from "../../ui/form/shape";
import { submitting } from "../../ui/parts";
import { SchemaForm } from "../../ui/SchemaForm";
import { Text, isRecord, isSame } from "../../ui/text";
import { asksAgain, leadOf, meantBy, optionsIn, repairIn, seemsYesOrNo, type Question } from "./reading";

export interface Answering {
  of: Question;
  give: (answer: unknown) => void;
  isBusy: boolean;
}

const MOST_BUTTONS = 6;

/** The kinds of answer that a person chooses among when the graph does not say which it takes. */
const KINDS = { "Yes or no": { type: "boolean" }, Words: { type: "string" }, "A number": { type: "number" }, JSON: {} };
const LISTED = "One of its options";

const EMPTY = "This answer is empty.";
const AMBIGUOUS =
  "This agent does not say what kind of answer it takes. If it expects a yes or a no, it may take any words for a " +
  "yes, even “no” or “false”. Send words only if it asks for them.";

const kindOf = (answer: unknown) =>
  ({ boolean: "Yes or no", string: "Words", number: "A number" })[typeof answer as string] ?? "JSON";

export function AnswerForm(props: Answering) {
  const { of, give, isBusy } = props;
  const repair = repairIn(of.value);
  const stated = of.response_schema ?? repair?.schema;
  const options = optionsIn(of.value);
  const guess = options ? LISTED : seemsYesOrNo(leadOf(of.value)) ? "Yes or no" : "Words";
  const kinds: Record<string, unknown> = stated
    ? { stated }
    : { ...(options && { [LISTED]: { enum: options } }), ...KINDS };

  function startingFrom(answer: unknown) {
    const kind = stated ? "stated" : answer === undefined || options ? guess : kindOf(answer);
    return { kind, typed: { [kind]: answer } };
  }
  const initial = startingFrom(repair ? (repair.value ?? undefined) : asksAgain(of) ? of.earlier!.answer : undefined);
  const [{ kind, typed }, change] = useDraft(`answer ${of.id}`, initial);
  const [doubted, setDoubted] = useState<{ value: unknown }>();
  const group = useId();

  if (of.is_breakpoint || (isRecord(of.value) && of.value.type === "mcp_approval"))
    return <Buttons {...props} answers={[null]} />;

  const [schema, value] = [kinds[kind], typed[kind]];
  const shape = shapeOf(schema, schema);
  const answers = shape.kind === "choice" && !shape.isNullable && shape.enum!.length <= MOST_BUTTONS && shape.enum;
  const takesAnyType = !stated || (shape.kind === "json" && !shape.type);
  const meant = takesAnyType && kind !== LISTED && typeof value === "string" ? meantBy(value) : undefined;
  const isDoubtful = meant !== undefined || isBlank(value);
  const isDoubted = isDoubtful && !answers && !!doubted && isSame(doubted.value, value);
  return (
    <form className="stack" onSubmit={submitting(() => (isDoubtful ? setDoubted({ value }) : give(value)))}>
      {!stated && (
        <div className="options" role="radiogroup" aria-label="Reply with">
          <span className="label">Reply with</span>
          {Object.keys(kinds).map((it) => (
            <label key={it} className="choice">
              <input type="radio" name={group} checked={it === kind} onChange={() => change({ kind: it })} />
              {it}
            </label>
          ))}
        </div>
      )}
      {!answers && (
        <SchemaForm
          label="Answer"
          schema={schema}
          value={value}
          onChange={(it) => change({ typed: { ...typed, [kind]: it } })}
        />
      )}
      {!stated && kind === "Yes or no" && <p className="quiet">If it asks you to type a word, choose Words.</p>}
      {isDoubted && (
        <p className="notice warn" role="alert">
          Nothing is sent yet. {meant === undefined ? EMPTY : AMBIGUOUS}
        </p>
      )}
      {answers ? (
        <Buttons key={kind} {...props} answers={answers} />
      ) : isDoubted ? (
        <div key="doubted" className="buttons decision">
          {meant !== undefined && (
            <button type="button" className="primary" autoFocus disabled={isBusy} onClick={() => give(meant)}>
              Answer {wordsFor(meant)}
            </button>
          )}
          <button type="button" disabled={isBusy} onClick={() => give(value)}>
            {meant === undefined ? "Send it empty" : "Send it as words"}
          </button>
        </div>
      ) : (
        <div key="typed" className="buttons decision">
          <button className="primary" disabled={isBusy}>
            Send the answer
          </button>
          {of.earlier?.answered_by && value === undefined && (
            <button type="button" onClick={() => change(startingFrom(of.earlier!.answer))}>
              Start from the last answer
            </button>
          )}
        </div>
      )}
    </form>
  );
}

function Buttons({ answers, give, isBusy }: Answering & { answers: unknown[] }) {
  return (
    <div className="buttons decision">
      {answers.map((it, at) => (
        <button
          key={at}
          type="button"
          className={it === true || it === null ? "primary" : undefined}
          data-action={it === false ? "reject" : it === true || it === null ? "approve" : undefined}
          disabled={isBusy}
          onClick={() => give(it)}
        >
          <Text>{it === null ? "Carry on" : wordsFor(it)}</Text>
        </button>
      ))}
    </div>
  );
}
