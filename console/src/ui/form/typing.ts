// Between a field's text and its value, and what is wrong with a value.
import { parseExactly } from "@counterfoil/client";
import { isRecord, isSame } from "../text";
import { isUnread, type Shape } from "./shape";

const WHOLE = /^-?\d+$/;
const NUMBER = /^-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;

export const isNumeric = ({ kind }: Shape) => kind === "integer" || kind === "number" || kind === "decimal";
const isNumber = (value: unknown) => typeof value !== "string" && NUMBER.test(JSON.stringify(value));

/** Whether the shape's own field can show `value`. What it cannot is shown as JSON, so that nothing is sent unseen. */
export function canShow(shape: Shape, value: unknown) {
  if (value === undefined || value === null) return true;
  if (isUnread(value)) return isNumeric(shape);
  if (shape.kind === "choice") return shape.enum!.some((it) => isSame(it, value));
  if (shape.kind === "text") return typeof value === "string";
  if (shape.kind === "list") return Array.isArray(value);
  if (isNumeric(shape)) return isNumber(value) || (shape.kind === "decimal" && typeof value === "string");
  return isRecord(value);
}

/** The `type` of the browser's own picker for a shape, if it has one that can show `value`. */
export function pickerFor({ kind, format }: Shape, value: unknown) {
  const fits = (pattern: RegExp) => value === undefined || value === null || pattern.test(String(value));
  if (kind !== "text") return undefined;
  if (format === "date" && fits(/^\d{4,}-\d\d-\d\d$/)) return "date";
  if (format === "time" && fits(/^\d\d:\d\d(:\d\d)?$/)) return "time";
  if (format === "date-time" && fits(/^\d{4,}-\d\d-\d\dT\d\d:\d\d/)) return "datetime-local";
}

export function textOf(shape: Shape, value: unknown): string {
  if (isUnread(value)) return value.$unread;
  if (shape.kind === "json") return JSON.stringify(value, null, 2) ?? "";
  if (value === undefined || value === null) return "";
  if (pickerFor(shape, value) === "datetime-local") {
    const at = new Date(String(value));
    return new Date(+at - at.getTimezoneOffset() * 60_000).toJSON()?.slice(0, 19) ?? "";
  }
  return typeof value === "string" ? value : JSON.stringify(value);
}

export function valueOf(shape: Shape, text: string): unknown {
  const trimmed = text.trim();
  if (shape.kind === "text" && text) return pickerFor(shape, text) === "datetime-local" ? withOffset(text) : text;
  if (!trimmed) return undefined;
  try {
    if (shape.kind === "json") return parseExactly(text);
    if (shape.kind === "decimal" && NUMBER.test(trimmed)) return trimmed;
    if (WHOLE.test(trimmed)) return parseExactly(String(BigInt(trimmed)));
    if (shape.kind === "number" && NUMBER.test(trimmed) && Number.isFinite(+trimmed)) return +trimmed;
  } catch {
    // It is not JSON yet.
  }
  return { $unread: text };
}

function withOffset(local: string) {
  if (!/T\d\d:\d\d(:\d\d)?$/.test(local)) return local;
  const minutes = -new Date(local).getTimezoneOffset();
  const offset = new Date(Math.abs(minutes) * 60_000).toJSON()?.slice(11, 16) ?? "00:00";
  return `${local.padEnd(19, ":00")}${minutes < 0 ? "-" : "+"}${offset}`;
}

const digitsOf = (value: unknown) => (typeof value === "string" ? value : JSON.stringify(value));
const sizeOf = (value: unknown) => (WHOLE.test(digitsOf(value)) ? BigInt(digitsOf(value)) : Number(digitsOf(value)));

const BOUNDS = [
  ["minimum", "at least", (it, bound) => it >= bound],
  ["exclusiveMinimum", "more than", (it, bound) => it > bound],
  ["maximum", "at most", (it, bound) => it <= bound],
  ["exclusiveMaximum", "less than", (it, bound) => it < bound],
] as [keyof Shape, string, (it: number | bigint, bound: number | bigint) => boolean][];

const boundsOf = (shape: Shape) => BOUNDS.filter(([name]) => isNumber(shape[name]));

/** Such as "more than 0 and at most 500". */
export const rangeOf = (shape: Shape) =>
  boundsOf(shape)
    .map(([name, words]) => `${words} ${digitsOf(shape[name])}`)
    .join(" and ");

/** Says what is wrong with a value that is there, or returns "". The server has the last word. */
export function problemWith(shape: Shape, value: unknown): string {
  if (shape.kind === "json") {
    if (isUnread(value)) return 'Write this as JSON, such as 90, true, "text" or {"name": "value"}.';
    if (shape.type === "object" && !isRecord(value)) return 'Write names and values, such as {"name": "value"}.';
    return shape.type === "array" && !Array.isArray(value) ? 'Write a list, such as ["one", "two"].' : "";
  }
  if (isNumeric(shape)) {
    if (shape.kind === "integer" && !WHOLE.test(digitsOf(value))) return "Write a whole number, in digits only.";
    if (!NUMBER.test(digitsOf(value))) return "Write a number, such as 1250.75, with no commas or units.";
    const isWithin = boundsOf(shape).every(([name, , holds]) => holds(sizeOf(value), sizeOf(shape[name])));
    if (!isWithin) return `It has to be ${rangeOf(shape)}.`;
    const steps = Number(digitsOf(value)) / (shape.multipleOf ?? NaN);
    if (Math.abs(steps - Math.round(steps)) > 1e-6) return `It has to be a multiple of ${shape.multipleOf}.`;
  }
  if (typeof value !== "string") return "";
  const { length } = [...value];
  if (length < (shape.minLength ?? 0)) return `Write at least ${shape.minLength} characters.`;
  if (length > (shape.maxLength ?? Infinity)) return `Write at most ${shape.maxLength} characters. It has ${length}.`;
  if (matches(shape.pattern, value)) return "";
  return shape.kind === "decimal" ? "It has too many digits." : "This is not written the way that is asked for.";
}

/** A pattern that JavaScript would read differently from Python is left to the server. */
function matches(pattern: string | undefined, text: string) {
  try {
    return !pattern || /\\[wWbB]|\[\[:/.test(pattern) || new RegExp(pattern, "u").test(text);
  } catch {
    return true;
  }
}
