import { useEffect, useState, type Ref } from "react";
import { go, withQuery } from "../address";
import { ORDERS, useQueue } from "./queue";
import { KINDS } from "./rows";

const asChoices = (names: (string | undefined)[]) => Object.fromEntries(names.filter(Boolean).map((it) => [it, it]));

/** The search and the filters. A change closes the open item, which might be taken for what was looked for. */
export function Finder({ field, onEnter }: { field: Ref<HTMLInputElement>; onEnter: () => void }) {
  const { wanted, whole } = useQueue();
  const [search, setSearch] = useState(wanted.search ?? "");
  const change = (more: Record<string, string>) =>
    go(withQuery("/inbox", { ...wanted, search, ...more }), { replace: true });
  const isTyped = search !== (wanted.search ?? "");
  useEffect(() => setSearch(wanted.search ?? ""), [wanted.search]);
  useEffect(() => {
    const timer = isTyped ? setTimeout(() => change({}), 250) : undefined;
    return () => clearTimeout(timer);
  }, [search, isTyped, withQuery("", wanted)]);

  const narrowing = [wanted.kind, wanted.name, wanted.role, wanted.mine].filter(Boolean).length;
  const select = (label: string, name: "kind" | "name" | "role" | "order", choices: Record<string, string>) => (
    <select aria-label={label} value={wanted[name] ?? ""} onChange={({ target }) => change({ [name]: target.value })}>
      {name !== "order" && <option value="">Any {label.toLowerCase()}</option>}
      {Object.entries(choices).map(([value, text]) => (
        <option key={value} value={value}>
          {text}
        </option>
      ))}
    </select>
  );
  return (
    <search className="finder">
      <input
        ref={field}
        type="search"
        aria-label="Search"
        placeholder="Search: an order, an amount, a name"
        maxLength={200}
        value={search}
        onChange={({ target }) => setSearch(target.value.replace(/\p{Cc}/gu, " "))}
        onKeyDown={({ key }) => key === "Enter" && (isTyped && change({}), onEnter())}
      />
      <details>
        <summary>
          Filter and sort{narrowing > 0 && ` (${narrowing} on)`}
          <span className="quiet"> · {ORDERS[wanted.order ?? "oldest"]}</span>
        </summary>
        <div>
          {select("Kind", "kind", KINDS)}
          {select("Action", "name", asChoices([...(whole?.names ?? []), wanted.name]))}
          {select("Role", "role", asChoices([...(whole?.roles ?? []), wanted.role]))}
          {select("Sort by", "order", ORDERS)}
          <label className="check">
            <input
              type="checkbox"
              checked={!!wanted.mine}
              onChange={({ target }) => change({ mine: target.checked ? "1" : "" })}
            />
            Only what I can decide
          </label>
        </div>
      </details>
      {wanted.run && (
        <p className="notice line">
          This shows one run only.
          <button onClick={() => change({ run: "" })}>Show all</button>
        </p>
      )}
    </search>
  );
}
