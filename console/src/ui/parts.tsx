import { parseExactly } from "@counterfoil/client";
import { useEffect, useId, useRef, useState, type ReactNode } from "react";
import { Link } from "wouter";
import { useFilters } from "../address";
import { guard } from "./guard";
import { Exact } from "./text";

const TONES: Record<string, string[]> = {
  good: ["succeeded", "committed", "approved", "used", "same", "answered", "fired", "received"],
  warn: ["waiting", "pending", "proposed", "edited", "timed_out", "timeout_held"],
  busy: ["queued", "running", "started", "accepted", "awaited"],
  bad: ["failed", "unknown", "rejected", "stuck", "refused", "contradicted"],
};

export const toneOf = (status: string) => Object.keys(TONES).find((it) => TONES[it].includes(status)) ?? "plain";

export const Status = ({ of }: { of: string }) => <span className={`status ${toneOf(of)}`}>{of}</span>;

export function duration(milliseconds: number) {
  const seconds = Math.round(milliseconds / 1000);
  if (milliseconds < 1000) return `${milliseconds.toFixed(milliseconds < 10 ? 1 : 0)} ms`;
  if (seconds < 60) return `${(milliseconds / 1000).toFixed(seconds < 10 ? 1 : 0)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  if (seconds < 172_800) return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
  return `${Math.round(seconds / 86_400)} days`;
}

export function useNow() {
  const [now, setNow] = useState(Date.now);
  useEffect(() => {
    const timer = setInterval(() => setNow(Date.now()), 1000);
    return () => clearInterval(timer);
  }, []);
  return now;
}

const DAY_AND_TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const THIS_YEAR = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "numeric",
  minute: "2-digit",
});
const dayFormat = (at: string) => (new Date(at).getFullYear() === new Date().getFullYear() ? THIS_YEAR : DAY_AND_TIME);
const TIME = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });

export const When = ({ at, isBrief }: { at: string; isBrief?: boolean }) => (
  <time dateTime={at} title={at}>
    {(isBrief ? TIME : dayFormat(at)).format(new Date(at))}
  </time>
);

export const RunLink = ({ id }: { id: string }) => (
  <Link className="id" to={`/runs/${id}`}>
    {id.slice(0, 8)}
  </Link>
);

export const EffectLink = ({ id }: { id: string }) => (
  <Link className="id" to={`/ledger/${id}`}>
    {id.slice(0, 8)}
  </Link>
);

export const Facts = ({ of }: { of: Record<string, ReactNode> }) => (
  <dl className="facts">
    {Object.entries(of).map(
      ([name, value]) =>
        !!value && (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ),
    )}
  </dl>
);

export function Copyable({ children }: { children: string }) {
  const [isCopied, setCopied] = useState(false);
  return (
    <span className="copyable">
      <Exact>{children}</Exact>
      {navigator.clipboard && (
        <button type="button" onClick={() => navigator.clipboard.writeText(children).then(() => setCopied(true))}>
          {isCopied ? "Copied" : "Copy"}
        </button>
      )}
    </span>
  );
}

export function Dialog({ title, onClose, children }: { title: string; onClose: () => void; children: ReactNode }) {
  const dialog = useRef<HTMLDialogElement>(null);
  const id = useId();
  useEffect(() => (dialog.current?.showModal(), guard(dialog.current)), []);
  return (
    <dialog ref={dialog} onClose={onClose} aria-labelledby={id} className="card">
      <h2 id={id}>{title}</h2>
      {children}
    </dialog>
  );
}

export const Dismiss = ({ children }: { children: string }) => (
  <button type="button" onClick={(event) => event.currentTarget.closest("dialog")?.close()}>
    {children}
  </button>
);

/** Its form cannot be sent while it holds anything but JSON. */
export function JsonField({ label, name, ...rest }: { label: string; name: string; required?: boolean }) {
  function check({ currentTarget: field }: { currentTarget: HTMLTextAreaElement }) {
    try {
      jsonIn(field.value);
      field.setCustomValidity("");
    } catch (error) {
      field.setCustomValidity(`This is not JSON: ${(error as Error).message}`);
    }
  }
  return (
    <label>
      {label}
      <textarea name={name} rows={3} className="exact" spellCheck={false} onInput={check} {...rest} />
    </label>
  );
}

export const jsonIn = (text: unknown) => (String(text ?? "").trim() ? parseExactly(String(text)) : null);

/** Unlike a form's `action`, this keeps what was typed if the server refuses it. */
export const submitting = (work: (form: FormData) => void) => (event: React.SubmitEvent<HTMLFormElement>) => {
  event.preventDefault();
  work(new FormData(event.currentTarget, event.nativeEvent.submitter));
};

export function Filters({ hint, choices }: { hint: string; choices: Record<string, string[]> }) {
  const [filters, change] = useFilters();
  const [search, setSearch] = useState(filters.search ?? "");
  useEffect(() => setSearch(filters.search ?? ""), [filters.search]);
  useEffect(() => {
    if (search === (filters.search ?? "")) return;
    const timer = setTimeout(() => change({ search }), 250);
    return () => clearTimeout(timer);
  });
  return (
    <search className="filters">
      <input
        type="search"
        aria-label="Search"
        placeholder={hint}
        maxLength={200}
        value={search}
        onChange={(event) => setSearch(event.target.value)}
      />
      {Object.entries(choices).map(([name, values]) => (
        <select
          key={name}
          aria-label={name}
          value={filters[name] ?? ""}
          onChange={(event) => change({ [name]: event.target.value })}
        >
          <option value="">Any {name}</option>
          {values.map((it) => (
            <option key={it}>{it}</option>
          ))}
        </select>
      ))}
    </search>
  );
}

/** On a narrow screen each row becomes a card, with its column's name beside each cell. */
export function Table<T extends { id: string }>(props: { rows: T[]; columns: Record<string, (row: T) => ReactNode> }) {
  const columns = Object.entries(props.columns);
  return (
    <table className="rows">
      <thead>
        <tr>
          {columns.map(([name]) => (
            <th key={name}>{name}</th>
          ))}
        </tr>
      </thead>
      <tbody>
        {props.rows.map((row) => (
          <tr key={row.id}>
            {columns.map(([name, cell]) => (
              <td key={name} data-column={name}>
                <div>{cell(row)}</div>
              </td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}
