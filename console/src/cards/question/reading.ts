// What can be told from the value of an `interrupt()`, which is whatever its graph's author chose.
import type { Schemas } from "@counterfoil/client";
import { isRecord, isSame } from "../../ui/text";
import { reviewOf } from "./reviews";

export type Question = Schemas["QuestionInFull"];

const TEXT_KEYS = ["question", "message", "prompt", "text", "title", "instruction", "description", "task", "query"];

const textKeyIn = (value: Record<string, unknown>) =>
  TEXT_KEYS.find((it) => value[it] && typeof value[it] === "string");

/** A contract's question, which asks a person for the value that a model could not get right. */
export const repairIn = (value: unknown) =>
  isRecord(value) && typeof value.contract === "string" && isRecord(value.schema) && Array.isArray(value.errors)
    ? { contract: value.contract, schema: value.schema, errors: value.errors, value: value.value }
    : undefined;

/** The question's own text, or words that stand in for it. */
export function leadOf(value: unknown): string {
  if (typeof value === "string" && value.trim()) return value;
  const [review, repair] = [reviewOf({ value }), repairIn(value)];
  if (review) return review.lead;
  if (repair) return `Please correct this ${repair.contract}`;
  const key = isRecord(value) && textKeyIn(value);
  return key ? String(value[key]) : "The agent needs an answer";
}

/** What `leadOf` leaves out. For a known format it is only the gist, as its form shows the whole. */
export function restOf(value: unknown): unknown {
  const [parts, repair] = [reviewOf({ value })?.parts, repairIn(value)];
  if (parts) return parts.length > 1 ? parts.map((it) => it.name).join(", ") : parts[0].args;
  if (repair) return repair.value ?? undefined;
  if (!isRecord(value)) return typeof value === "string" || value === null ? undefined : value;
  const rest = Object.entries(value).filter(([name]) => name !== textKeyIn(value));
  return rest.length ? Object.fromEntries(rest) : undefined;
}

export function optionsIn(value: unknown) {
  const options = isRecord(value) ? (value.options ?? value.choices) : undefined;
  return Array.isArray(options) && options.length && options.every((it) => typeof it === "string")
    ? options
    : undefined;
}

const ASKS_WHETHER =
  /(^|[.:!]\s+)(ok|okay|approve|confirm|proceed|continue|is|are|do|does|did|shall|should|may)\b[^]*\?\s*$/i;
const ASKS_WHAT = /\b(what|which|who|when|where|why|how|or)\b|\by(es)?\s*\/\s*no?\b/i;

/** Only the guess of which kind of answer to offer first rests on this. */
export const seemsYesOrNo = (text: string) => ASKS_WHETHER.test(text) && !ASKS_WHAT.test(text);

const NO =
  /^\W*((no+|nope|nah|not|never|don['’]?t|do not|false|reject(ed)?|den(y|ied)|declined?|refused?|cancel|stop|abort|nein|non|nee|nej)(?!\p{L})|(n|f|0|off|none|null)\W*$)/iu;
const YES = /^\W*(y|yes|true)\W*$/i;

/** The yes or no that a person may mean by some text. To Python's `if`, all text is a yes. */
export const meantBy = (text: string) => (NO.test(text) ? false : YES.test(text) ? true : undefined);

/** Whether this asks once more for what its node was last told, and not for the next thing. */
export function asksAgain({
  value,
  response_schema,
  earlier,
}: Pick<Question, "value" | "response_schema" | "earlier">) {
  if (!earlier?.answered_by || !isSame(response_schema, earlier.response_schema)) return false;
  const text = leadOf(value);
  const quotesIt = typeof earlier.answer === "string" && earlier.answer.length > 1 && text.includes(earlier.answer);
  return text.includes(leadOf(earlier.value)) || (quotesIt && /\b(not|no|invalid|must|again)\b/i.test(text));
}
