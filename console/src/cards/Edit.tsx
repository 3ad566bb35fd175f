// Changing an approval's arguments, and showing a change that was made.
import type { Schemas } from "@counterfoil/client";
import { Fragment } from "react";
import { Changes } from "../ui/Changes";
import { SchemaForm, schemaLike } from "../ui/SchemaForm";
import { inWords, isUnread } from "../ui/form/shape";
import { isSame } from "../ui/text";
import { Refusal } from "./Refusal";

type Approval = Schemas["Approval"];
export type Values = Record<string, unknown>;

/** Returns the values that differ from the approval's. The others are never sent. */
export const changesIn = (of: Approval, values: Values) =>
  Object.fromEntries(Object.entries(values).filter(([name, it]) => !isSame(it, of.arguments[name])));

interface Props {
  of: Approval;
  values: Values;
  schemas: Schemas["Background"]["schemas"];
  refusal: Error | null;
  onChange: (name: string, value: unknown) => void;
}

export function EditFields({ of, values, schemas, refusal, onChange }: Props) {
  const changed = changesIn(of, values);
  const names = Object.keys(changed);
  // The server names a value that is not valid. A policy's refusal is about all that were changed.
  const words = refusal?.message.split(/\W+/) ?? [];
  const refused = names.find((it) => words.includes(it)) ?? names.at(-1);
  const read = Object.entries(changed).filter(([, it]) => it !== undefined && !isUnread(it));
  return (
    <fieldset className="editing">
      <legend>New values</legend>
      {of.editable.map((name, at) => (
        <Fragment key={name}>
          <SchemaForm
            label={inWords(name)}
            schema={schemas[name] ?? schemaLike(of.arguments[name])}
            autoFocus={at === 0}
            value={values[name]}
            onChange={(it) => onChange(name, it)}
          />
          {name === refused && <Refusal error={refusal} words={{ edit_refused: withoutPreamble(refusal) }} />}
        </Fragment>
      ))}
      <section aria-label="Your change">
        <Changes
          before={of.arguments}
          after={{ ...of.arguments, ...Object.fromEntries(read) }}
          otherwise={names.length ? "That cannot be used as it is written." : "Nothing is changed yet."}
        />
      </section>
      {of.approved_by.length > 0 && <p className="quiet">The approvals given so far will not count for new values.</p>}
    </fieldset>
  );
}

const withoutPreamble = (refusal: Error | null) => refusal?.message.replace(/^The change was refused[^.]*\. /, "");

export const Edited = ({ of }: { of: { asked: Values | null; arguments: Values } }) =>
  of.asked && (
    <section className="notice stack" aria-label="What an approver changed">
      <span>An approver changed what was asked for.</span>
      <Changes before={of.asked} after={of.arguments} otherwise="The arguments are the same." />
    </section>
  );
