import { createContext, use, useState, type ReactNode } from "react";
import { Text, isSame, marked } from "../text";
import { Input, hintFor, useValidity, type FieldProps } from "./Input";
import { blank, inWords, member, shapeOf, type Schema } from "./shape";
import { canShow } from "./typing";

/** `root` is the whole schema, in which references are looked up. */
export const Whole = createContext<{ root: unknown; errors?: Record<string, string> }>({ root: undefined });

const below = ({ path }: FieldProps, name: string | number) => (path ? `${path}.${name}` : String(name));

type Values = Record<string, unknown>;

export function Field({ schema, ...props }: Omit<FieldProps, "shape"> & { schema: unknown }) {
  const { root, errors = {} } = use(Whole);
  const own = shapeOf(schema, root);
  const error = member(errors, props.path) as string | undefined;
  // Once it is JSON it stays so, or the control would be replaced in the middle of typing.
  const [isJson, setJson] = useState(false);
  if (!isJson && !canShow(own, props.value)) setJson(true);
  const shape = isJson || !canShow(own, props.value) ? { ...own, kind: "json" as const } : own;
  const { label, value, onChange } = props;
  const Parts = { object: Properties, list: Items, mapping: Entries }[shape.kind as string];
  return (
    <>
      {Parts ? <Parts {...props} {...{ shape, error }} /> : <Input {...props} {...{ shape, error }} />}
      {shape.isNullable && shape.default !== undefined && shape.default !== null && (
        <label className="check">
          <input
            type="checkbox"
            checked={value === null}
            onChange={(it) => onChange(it.target.checked ? null : undefined)}
          />
          <Text>{`No value for ${label}`}</Text>
        </label>
      )}
    </>
  );
}

function Group({ shape, label, isRequired, error, children }: FieldProps & { children: ReactNode }) {
  const hint = hintFor(shape);
  return (
    <fieldset>
      <legend>
        {marked(label, false)}
        {(!isRequired || shape.isNullable) && <small aria-hidden> optional</small>}
      </legend>
      {hint && (
        <small>
          <Text>{hint}</Text>
        </small>
      )}
      {children}
      <small className="bad">{error && <Text>{error}</Text>}</small>
    </fieldset>
  );
}

const Action = (props: { verb: string; of: string; onClick: () => void; disabled?: boolean }) => (
  <button type="button" aria-label={`${props.verb} ${props.of}`} disabled={props.disabled} onClick={props.onClick}>
    {props.verb}
  </button>
);

const without = (values: Values, name: string) =>
  Object.fromEntries(Object.entries(values).filter(([it]) => it !== name));

/** Pydantic makes a title of each name, "Order Id", and a reference's title is that of a class. */
function labelFor(name: string, { title }: Schema) {
  return title && title.toLowerCase() !== name.replaceAll("_", " ").toLowerCase().trim() ? title : inWords(name);
}

/** An optional object is not there until it is added, which is also what ends a recursive schema. */
function Properties(props: FieldProps) {
  const { shape, label, onChange, isRequired } = props;
  const values = props.value as Values | null | undefined;
  const isOptional = !isRequired || shape.isNullable;
  if (!values)
    return (
      <Group {...props}>
        <Action verb="Add" of={label} onClick={() => onChange({})} />
      </Group>
    );
  return (
    <Group {...props}>
      {Object.keys({ ...shape.properties, ...values }).map((name) => {
        const schema = member(shape.properties!, name) as Schema | undefined;
        return (
          <Field
            key={name}
            schema={schema}
            path={below(props, name)}
            label={labelFor(name, schema ?? {})}
            isRequired={!!shape.required?.includes(name)}
            value={member(values, name)}
            onChange={(it) =>
              onChange(it === undefined && schema ? without(values, name) : { ...values, [name]: it ?? null })
            }
          />
        );
      })}
      {isOptional && <Action verb="Remove" of={label} onClick={() => onChange(undefined)} />}
    </Group>
  );
}

function Items(props: FieldProps) {
  const { shape, label, onChange, isRequired } = props;
  const items = (props.value ?? []) as unknown[];
  const item = shapeOf(shape.items, use(Whole).root);
  const change = (next: unknown[]) => onChange(next.length || isRequired ? next : undefined);
  const isTooFew = Array.isArray(props.value) && items.length < (shape.minItems ?? 0);
  const isRepeated = shape.uniqueItems && items.some((it, at) => items.findIndex((other) => isSame(it, other)) < at);
  return (
    <Group {...props}>
      {items.map((it, at) => (
        <div key={at} className="entry">
          <Field
            schema={shape.items}
            path={below(props, at)}
            label={`${label} ${at + 1}`}
            isRequired
            value={it}
            onChange={(next) => change(items.with(at, next ?? null))}
          />
          <Action verb="Remove" of={`${label} ${at + 1}`} onClick={() => change(items.toSpliced(at, 1))} />
        </div>
      ))}
      <Action
        verb="Add"
        of={`to ${label}`}
        disabled={items.length >= (shape.maxItems ?? Infinity)}
        onClick={() => change([...items, blank(item) ?? null])}
      />
      <Obstacle problem={isTooFew ? `Add at least ${shape.minItems}.` : isRepeated ? "No two may be the same." : ""} />
    </Group>
  );
}

/** Keeps a form from being sent for a problem that belongs to no one control. */
export function Obstacle({ problem }: { problem: string }) {
  const control = useValidity<HTMLInputElement>(problem);
  return (
    problem && (
      <small className="obstacle">
        <input ref={control} tabIndex={-1} aria-label={problem} />
        {problem}
      </small>
    )
  );
}

function Entries(props: FieldProps) {
  const { shape, label, onChange, isRequired } = props;
  const values = (props.value ?? {}) as Values;
  const entry = shapeOf(shape.additionalProperties, use(Whole).root);
  const [name, setName] = useState("");
  const isTaken = Object.hasOwn(values, name);
  const control = useValidity<HTMLInputElement>(
    name && (isTaken ? "That name is taken." : "Press Add, or clear this."),
  );
  const change = (next: Values) => onChange(Object.keys(next).length || isRequired ? next : undefined);
  const add = () => name && !isTaken && (change({ ...values, [name]: blank(entry) ?? null }), setName(""));
  return (
    <Group {...props}>
      {Object.entries(values).map(([key, it]) => (
        <div key={key} className="entry">
          <Field
            schema={shape.additionalProperties}
            path={below(props, key)}
            label={key}
            isRequired
            value={it}
            onChange={(next) => change({ ...values, [key]: next ?? null })}
          />
          <Action verb="Remove" of={key} onClick={() => change(without(values, key))} />
        </div>
      ))}
      <div className="entry">
        <input
          ref={control}
          aria-label={`A new name in ${label}`}
          placeholder="A new name"
          value={name}
          onChange={(event) => setName(event.target.value)}
          onKeyDown={(event) => event.key === "Enter" && (event.preventDefault(), add())}
        />
        <Action verb="Add" of={`to ${label}`} disabled={!name || isTaken} onClick={add} />
      </div>
    </Group>
  );
}
