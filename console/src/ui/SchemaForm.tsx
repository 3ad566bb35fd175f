import { useEffect, useRef } from "react";
import "../styles/form.css";
import { Field, Whole } from "./form/Field";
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
  autoFocus?: boolean;
  /** What the server found wrong, by the field's path, such as "items.0.cents". The whole is "". */
  errors?: Record<string, string>;
}

/**
 * Typed fields for a JSON value. They keep the `<form>` that they are in from being submitted while one is invalid.
 * An optional field that is left alone is left out, so its default stays the server's to apply.
 */
export function SchemaForm({ schema, value, onChange, label, isOptional = false, autoFocus, errors }: Props) {
  const whole = completed(schema, schema, value, !isOptional);
  useEffect(() => void (isSame(whole, value) || onChange(whole)));
  const fields = useRef<HTMLDivElement>(null);
  useEffect(
    () => void (autoFocus && fields.current?.querySelector<HTMLElement>("input, select, textarea")?.focus()),
    [autoFocus],
  );
  return (
    <Whole value={{ root: schema, errors }}>
      <div className="schema-form" ref={fields}>
        <Field
          key={JSON.stringify(schema)}
          schema={schema}
          label={label}
          path=""
          isRequired={!isOptional}
          value={whole}
          onChange={(it) => onChange(completed(schema, schema, it, !isOptional))}
        />
      </div>
    </Whole>
  );
}
