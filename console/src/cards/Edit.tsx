// Changing an approval's arguments, and showing a change that was made.
import { parseExactly, type Schemas } from "@counterfoil/client";
import { Link } from "wouter";
import { useRead } from "../session";
import { Changes } from "../ui/Changes";
import { Failure, Loading } from "../ui/states";
import { Exact, isSame } from "../ui/text";

type Approval = Schemas["Approval"];
type Values = Record<string, unknown>;

/** What has been typed, by argument. A field that nobody has touched is not here, and so is never sent. */
export type Drafts = Record<string, string>;

const isText = (value: unknown) => typeof value === "string";

/** Returns the values that differ from the approval's, and the fields that cannot be read. */
export function readDrafts(of: Approval, drafts: Drafts) {
  const changed: Values = {};
  const unread: string[] = [];
  for (const [name, text] of Object.entries(drafts)) {
    try {
      const value = isText(of.arguments[name]) ? text : parseExactly(text);
      if (!isSame(value, of.arguments[name])) changed[name] = value;
    } catch {
      unread.push(name);
    }
  }
  return { changed, unread };
}

export function EditFields({ of, drafts, onChange }: { of: Approval; drafts: Drafts; onChange: (it: Drafts) => void }) {
  const { changed, unread } = readDrafts(of, drafts);
  return (
    <fieldset className="editing">
      <legend>New values</legend>
      {of.editable.map((name, at) => {
        const value = of.arguments[name] ?? null;
        return (
          <label key={name}>
            <Exact>{name}</Exact>
            <textarea
              rows={1}
              className="exact"
              spellCheck={false}
              autoFocus={at === 0}
              aria-invalid={unread.includes(name)}
              value={drafts[name] ?? (isText(value) ? value : JSON.stringify(value, null, 2))}
              onChange={(event) => onChange({ ...drafts, [name]: event.target.value })}
            />
            {unread.includes(name) && <small className="bad">Write it as JSON, such as 90, true or "text".</small>}
          </label>
        );
      })}
      <section aria-label="Your change">
        <Changes before={of.arguments} after={{ ...of.arguments, ...changed }} otherwise="Nothing is changed yet." />
      </section>
      {of.approved_by.length > 0 && <p className="quiet">The approvals given so far will not count for new values.</p>}
    </fieldset>
  );
}

export const Edited = ({ of }: { of: { asked: Values | null; arguments: Values } }) =>
  of.asked && (
    <section className="notice warn stack" aria-label="What an approver changed">
      <span>An approver changed what was asked for.</span>
      <Changes before={of.asked} after={of.arguments} otherwise="The arguments are the same." />
    </section>
  );

const FATES: Record<Approval["status"], string> = {
  pending: "waits for approval",
  approved: "has been approved",
  used: "was approved and sent",
  rejected: "was rejected",
  same: "was found to be done already",
  expired: "has expired",
  void: "has been withdrawn too",
};

/** What became of a void approval, if it was asked for again in a form that this person may see. */
export function Successor({ of }: { of: Approval }) {
  const others = useRead(["approvals of", of.thread], (api) =>
    api.GET("/v1/approvals", { params: { query: { thread: of.thread } } }),
  );
  if (!others.data) return others.error ? <Failure error={others.error} retry={others.refetch} /> : <Loading />;
  const next = others.data.items.find((it) => it.replaces === of.id);
  if (!next) return <p className="notice">It was withdrawn, and nothing was sent under it.</p>;
  return (
    <div className="notice stack">
      <span>
        <Link to={`/inbox/approval/${next.id}`}>A new request</Link> replaces it, which {FATES[next.status]}.
      </span>
      <Changes before={of.arguments} after={next.arguments} otherwise="The arguments are the same." />
    </div>
  );
}
