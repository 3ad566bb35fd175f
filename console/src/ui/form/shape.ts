// Reading a JSON Schema, as Pydantic and LangGraph write them, into the kind of field that suits it.
import { isRecord } from "../text";

export interface Schema {
  $ref?: string;
  allOf?: Schema[];
  anyOf?: Schema[];
  oneOf?: Schema[];
  type?: string | string[];
  title?: string;
  description?: string;
  default?: unknown;
  const?: unknown;
  enum?: unknown[];
  format?: string;
  pattern?: string;
  minLength?: number;
  maxLength?: number;
  minimum?: unknown;
  maximum?: unknown;
  exclusiveMinimum?: unknown;
  exclusiveMaximum?: unknown;
  multipleOf?: number;
  items?: Schema;
  prefixItems?: Schema[];
  minItems?: number;
  maxItems?: number;
  uniqueItems?: boolean;
  properties?: Record<string, Schema>;
  required?: string[];
  additionalProperties?: Schema | boolean;
}

type Kind = "choice" | "text" | "integer" | "number" | "decimal" | "list" | "object" | "mapping" | "json";

/** A schema with its references followed, and with `null` taken out of its alternatives. */
export type Shape = Schema & { kind: Kind; isNullable: boolean };

/** No real schema is this deep in references or in required objects, so one that is has a loop. */
const DEEPEST = 12;

export function shapeOf(given: unknown, root: unknown, depth = 0): Shape {
  const schema: Schema = isRecord(given) && depth < DEEPEST ? given : {};
  const { $ref, allOf, anyOf, oneOf, ...own } = schema;
  const inner = (it: unknown) => shapeOf(it, root, depth + 1);
  if ($ref) return { ...inner(lookUp($ref, root)), ...own };
  if (allOf?.length === 1) return { ...inner(allOf[0]), ...own };
  if (Array.isArray(own.type)) {
    const { type, ...rest } = own;
    return inner({ ...rest, anyOf: type.map((it) => (it === "null" ? { type: it } : { ...rest, type: it })) });
  }
  const alternatives = (anyOf ?? oneOf)?.map(inner);
  if (alternatives && !own.properties) {
    const isNullable = alternatives.some((it) => it.type === "null" || it.isNullable);
    return { ...united(alternatives.filter((it) => it.type !== "null")), ...own, isNullable };
  }
  const choices = "const" in own ? [own.const] : own.type === "boolean" ? (own.enum ?? [true, false]) : own.enum;
  if (!choices) return { ...own, kind: kindOf(own), isNullable: own.type === "null" };
  return { ...own, kind: "choice", enum: choices.filter((it) => it !== null), isNullable: choices.includes(null) };
}

function lookUp(reference: string, root: unknown) {
  const [document, ...path] = reference.split("/").map((it) => it.replaceAll("~1", "/").replaceAll("~0", "~"));
  return document === "#" ? path.reduce((at, name) => (isRecord(at) ? at[name] : undefined), root) : undefined;
}

function kindOf({ type, properties, additionalProperties: values, items, prefixItems }: Schema): Kind {
  if (type === "string") return "text";
  if (type === "integer" || type === "number") return type;
  if (type === "array" && !prefixItems && isRecord(items) && Object.keys(items).length) return "list";
  if (properties && (Object.keys(properties).length || !values)) return "object";
  return type === "object" && isRecord(values) && Object.keys(values).length ? "mapping" : "json";
}

function united(shapes: Shape[]): Omit<Shape, "isNullable"> {
  if (shapes.length === 1) return shapes[0];
  const kinds = [...new Set(shapes.map((it) => it.kind))].sort().join(" ");
  const [number, text] = ["number", "text"].map((kind) => shapes.find((it) => it.kind === kind));
  if (kinds === "choice") return { kind: "choice", enum: shapes.flatMap((it) => it.enum) };
  if (kinds === "integer number") return number!;
  // Pydantic's Decimal. It is sent as text, which keeps every digit.
  if (kinds === "number text" && shapes[0] === number) return { ...number, pattern: text!.pattern, kind: "decimal" };
  return { kind: "json" };
}

/** Returns a schema with the types that `value` has, for changing a value whose own schema is not known. */
export function schemaLike(value: unknown): Schema {
  if (typeof value === "string" || typeof value === "boolean") return { type: typeof value };
  if (value === null || value === undefined || Array.isArray(value)) return {};
  if (!isRecord(value)) return { type: "number" };
  const properties = Object.fromEntries(Object.entries(value).map(([name, it]) => [name, schemaLike(it)]));
  return { type: "object", properties, required: Object.keys(value), additionalProperties: true };
}

/** Text that is not yet a value. It stands in the value's place, so that a draft keeps it, and its field is invalid. */
export type Unread = { $unread: string };
export const isUnread = (value: unknown): value is Unread => isRecord(value) && typeof value.$unread === "string";

export const hasUnread = (value: unknown) => !!JSON.stringify(value)?.includes('{"$unread":');

export const member = (of: Record<string, unknown>, name: string) => (Object.hasOwn(of, name) ? of[name] : undefined);

/** Returns `value` with the required parts that need no typing: `null`, an empty list, the only choice. */
export function completed(schema: unknown, root: unknown, value: unknown, isRequired = true, depth = 0): unknown {
  const shape = shapeOf(schema, root);
  if (value === undefined && isRequired && depth < DEEPEST) value = shape.isNullable ? null : blank(shape);
  const inner = (part: unknown, it: unknown, isNeeded = true) => completed(part, root, it, isNeeded, depth + 1);
  if (shape.kind === "list" && Array.isArray(value)) return value.map((it) => inner(shape.items, it));
  if (!isRecord(value) || isUnread(value) || (shape.kind !== "object" && shape.kind !== "mapping")) return value;
  const parts = Object.keys({ ...value, ...shape.properties }).map((name) => {
    const part = member(shape.properties ?? {}, name) ?? shape.additionalProperties;
    return [name, inner(part, member(value, name), !!shape.required?.includes(name))];
  });
  return Object.fromEntries(parts.filter(([, it]) => it !== undefined));
}

export function blank({ kind, enum: choices }: Shape) {
  if (kind === "object" || kind === "mapping") return {};
  if (kind === "list") return [];
  return choices?.length === 1 ? choices[0] : undefined;
}

/** `order_id` and `orderId` become "Order id". */
export function inWords(name: string) {
  const words = name.replace(/(?<=[a-z])[A-Z](?=[a-z])/g, (it) => ` ${it.toLowerCase()}`).replaceAll("_", " ");
  return words.trim().replace(/^./, (it) => it.toUpperCase()) || name;
}
