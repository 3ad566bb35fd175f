import { useEffect } from "react";
import "../styles/form.css";
import { Field, RootSchema } from "./form/Field";
import { completed } from "./form/shape";
import { isSame } from "./text";

export { schemaLike } from "./form/shape";

interface Props {
  /** A JSON Schema. Without one, and for any part that has no better field, JSON is typed. */
  schema: unknown;
  /** `undefined` while nothing is filled in. It is fit to send only once the form around these fields is valid. */
  value: unknown;
  onChange: (value: unknown) => void;
  label: string;
  /** Whether the whole may be left empty. */
  isOptional?: boolean;
}

/**
 * Typed fields for a JSON value. They keep the `<form>` that they are in from being submitted while one is invalid.
 * An optional field that is left alone is left out, so its default stays the server's to apply.
 */
export function SchemaForm({ schema, value, onChange, label, isOptional = false }: Props) {
  const whole = completed(schema, schema, value, !isOptional);
  useEffect(() => void (isSame(whole, value) || onChange(whole)));
  return (
    <RootSchema value={schema}>
      <div className="schema-form">
        <Field
          key={JSON.stringify(schema)}
          schema={schema}
          label={label}
          isRequired={!isOptional}
          value={whole}
          onChange={(it) => onChange(completed(schema, schema, it, !isOptional))}
        />
      </div>
    </RootSchema>
  );
}
