import { useEffect, useId, useRef, useState } from "react";
import { Text, isRecord, isSame, marked } from "../text";
import type { Shape } from "./shape";
import { isNumeric, pickerFor, problemWith, rangeOf, textOf, valueOf } from "./typing";

export interface FieldProps {
  shape: Shape;
  label: string;
  value: unknown;
  onChange: (value: unknown) => void;
  isRequired: boolean;
  path: string;
  /** The server's, which does not keep the form from being sent again. */
  error?: string;
}

/** Whether a value says nothing: it is absent, `null`, or empty. */
export const isBlank = (value: unknown) =>
  value == null || value === "" || ((Array.isArray(value) || isRecord(value)) && !Object.keys(value).length);

export function wordsFor(value: unknown) {
  if (typeof value === "boolean") return value ? "Yes" : "No";
  return typeof value === "string" && value ? value : JSON.stringify(value);
}

/** Returns the ref for a control whose form cannot be sent while there is a `problem`. */
export function useValidity<T extends { setCustomValidity(problem: string): void }>(problem: string) {
  const control = useRef<T>(null);
  useEffect(() => control.current?.setCustomValidity(problem));
  return control;
}

/** One control, with its label, its hint and what is wrong with it. */
export function Input({ shape, label, value, onChange, isRequired, error }: FieldProps) {
  const id = useId();
  const [isJudged, setJudged] = useState(false);
  // "1.50" and "1.5" are one value, so the text is kept for as long as it says what the value is.
  const [typed, setTyped] = useState<string>();
  const isEmpty = value === undefined || (value === null && shape.kind !== "json");
  const read = valueOf(shape, typed ?? "");
  const isTyped = typed !== undefined && (isSame(read, value) || (read === undefined && value === null));
  const isNeeded = isRequired && !shape.isNullable;
  const missing = shape.kind === "choice" ? "Choose one." : "Fill this in.";
  const isLeft = isEmpty || (isTyped && (read === undefined || (isNeeded && !typed.trim())));
  const problem = isLeft ? (isNeeded ? missing : "") : problemWith(shape, value);
  const hint = hintFor(shape);
  const control = {
    id,
    ref: useValidity<HTMLInputElement & HTMLSelectElement & HTMLTextAreaElement>(problem),
    "aria-required": isNeeded,
    "aria-invalid": (isJudged && !!problem) || !!error,
    "aria-describedby": `${id}-hint ${id}-problem`,
    onInvalid: () => setJudged(true),
  };
  const typing = {
    ...control,
    value: isTyped ? typed : textOf(shape, value),
    onChange: ({ target }: { target: { value: string } }) => {
      setTyped(target.value);
      onChange(valueOf(shape, target.value));
    },
  };
  const picker = pickerFor(shape, value);
  return (
    <div className="field">
      <div>
        <label htmlFor={id}>{marked(label, false)}</label>
        {!isNeeded && <small> optional</small>}
      </div>
      <small id={`${id}-hint`}>{hint && <Text>{hint}</Text>}</small>
      {shape.kind === "choice" ? (
        <select
          {...control}
          value={shape.enum!.findIndex((it) => isSame(it, value))}
          onChange={(event) => onChange(shape.enum![+event.target.value])}
        >
          <option value={-1}>{isNeeded ? "Choose…" : ""}</option>
          {shape.enum!.map((it, at) => (
            <option key={at} value={at}>
              {wordsFor(it)}
            </option>
          ))}
        </select>
      ) : picker ? (
        <input {...typing} type={picker} />
      ) : isNumeric(shape) ? (
        <input {...typing} autoComplete="off" />
      ) : shape.kind === "json" ? (
        <textarea {...typing} rows={2} className="exact" spellCheck={false} />
      ) : (
        <textarea {...typing} rows={1} />
      )}
      <small id={`${id}-problem`} className="bad">
        {(isJudged && problem) || (error && <Text>{error}</Text>)}
      </small>
    </div>
  );
}

export function hintFor(shape: Shape) {
  const range = rangeOf(shape);
  const sentences = [
    shape.description?.trim().replace(/(?<![.?!:])$/, "."),
    shape.kind === "json" && "Written as JSON.",
    range && `${range.replace(/^./, (it) => it.toUpperCase())}.`,
    shape.format === "date-time" && "In your time zone.",
    !isBlank(shape.default) && `If left empty: ${wordsFor(shape.default)}.`,
  ];
  return sentences.filter(Boolean).join(" ");
}
