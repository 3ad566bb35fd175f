import { Exact, Value, isRecord, isSame } from "./text";

type Change = { path: string; before: unknown; after: unknown };

function* changes(before: unknown, after: unknown, path: string): Generator<Change> {
  if (isSame(before, after)) return;
  if (!(isRecord(before) && isRecord(after)) && !(Array.isArray(before) && Array.isArray(after)))
    return yield { path, before, after };
  const [old, now] = [before, after].map((it) => new Map(Object.entries(it)));
  for (const name of new Set([...old.keys(), ...now.keys()]))
    yield* changes(old.get(name), now.get(name), path ? `${path}.${name}` : name);
}

export function Changes({ before, after, otherwise }: { before: unknown; after: unknown; otherwise: string }) {
  const found = [...changes(before, after, "")];
  if (!found.length) return <p className="quiet">{otherwise}</p>;
  const side = (label: string, value: unknown) =>
    value !== undefined && (
      <div className={label.toLowerCase()}>
        <span className="label">{label}</span>
        <Value of={value} />
      </div>
    );
  return (
    <ul className="changes">
      {found.map((it, at) => (
        <li key={at}>
          <Exact>{it.path || "(the whole)"}</Exact>
          {side("Before", it.before)}
          {side("After", it.after)}
        </li>
      ))}
    </ul>
  );
}
